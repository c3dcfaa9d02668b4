"""Blank videos in place of those that a batch has yet to make, so that jobs which take them are validated up front."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from reelwright.job.options import Job
from reelwright.task import Task
from shared.errors import UserError

SHOWN_AS = "the earlier job's video"


class StandIns:
    """Temporary videos, each with the size, rate, length and record of a task's. Use it as a context manager."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._paths: dict[str, Path] = {}  # by the identity of the video
        self._identities: dict[str, str] = {}  # by path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def of(self, task: Task) -> Path:
        identity = repr((task.mark, task.job.seed, sorted(task.weights.items())))
        if identity not in self._paths:
            try:
                path = self._folder / str(len(self._paths)) / f"{SHOWN_AS}.mp4"
                _write_blank(path, task)
            except OSError as error:
                raise UserError(f"A temporary file cannot be written ({error.strerror}). Free some space.") from error
            self._paths[identity] = path
            self._identities[str(path)] = identity
        return self._paths[identity]

    def stamp(self, path: Path) -> Sequence[tuple[str, int, int]]:
        """What identifies the video that a stand-in is for, wherever that is saved. Empty for any other file."""
        return [(self._identities[str(path)], 0, 0)] if str(path) in self._identities else []

    def hidden_in(self, job: Job) -> Job:
        """The job with words in place of a stand-in's path."""
        return job.with_media(lambda path: SHOWN_AS if path in self._identities else path)

    @cached_property
    def _folder(self) -> Path:
        return Path(self._stack.enter_context(TemporaryDirectory(prefix="reelwright-", ignore_cleanup_errors=True)))


def _write_blank(path: Path, task: Task) -> None:
    """Encodes one frame, and stores it once for each frame of the task's video."""
    import av  # PyAV and NumPy would slow every other dry run
    import numpy as np

    from reelwright.output.record import record_text

    video = task.finishing.output
    width, height = video.size
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        container.metadata["comment"] = record_text(task.job, {})
        stream = container.add_stream("libx264", rate=video.fps, options={"preset": "ultrafast"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = width, height
        black = av.VideoFrame.from_ndarray(np.zeros((height, width, 3), np.uint8), format="rgb24")
        [encoded] = [*stream.encode(black), *stream.encode()]
        for number in range(video.frames):
            packet = av.Packet(bytes(encoded))
            packet.stream = stream
            packet.time_base = 1 / video.fps
            packet.pts = packet.dts = number
            packet.duration = 1
            packet.is_keyframe = True
            container.mux(packet)
