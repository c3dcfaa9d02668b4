"""A job's work so far, kept on disk so that the same job, run again, goes on from there."""

import time
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from models.family import Files
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import Window, windows_of
from reelwright.render.disk_caches import latent_cache
from shared.errors import UserError
from shared.files import stamp
from shared.monitor import Monitor

SAVE_EVERY = 30.0  # seconds


class ResumeStore:
    """An entry for each window: the denoiser's state, and in the end its `latents` alone."""

    def __init__(self, job: ResolvedJob, files: Files, monitor: Monitor) -> None:
        self._job, self._monitor, self._saved_at = job, monitor, time.monotonic()
        self._key = (
            job.with_paths(lambda path: repr(stamp(Path(path)))).model_dump(exclude={"format", "preset", "name"}),
            [repr(stamp(path)) for path in files.values()],
        )
        self.used = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SAVE_EVERY

    def get(self, window: Window) -> dict[str, Tensor]:
        saved = latent_cache().get((self._key, window.index)) or {}
        self.used |= bool(saved)
        return saved

    def put(self, window: Window, tensors: Mapping[str, Tensor]) -> None:
        try:
            latent_cache().put((self._key, window.index), tensors)
        except UserError as error:  # the video may still have room
            self._monitor.notice(str(error))
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        for window in windows_of(self._job):
            latent_cache().discard((self._key, window.index))
