"""What the tests of finishing share."""

from pathlib import Path
from types import SimpleNamespace

import av
import pytest

from tests.media.sound_files import clicks, sound_file
from tools.random_rife import write_rife
from tools.random_upscalers import TINY_COMPACT, write_upscaler

SMALL = {"prompt": "a red circle", "model": "demo", "size": "32x32", "frames": 5, "steps": 2, "seed": 1}


def flags(options):
    return [text for key, value in options.items() for text in (f"--{key.replace('_', '-')}", str(value))]


def probe(video):
    """An mp4's figures, read without the project's own reader."""
    with av.open(str(video)) as container:
        picture = container.streams.video[0]
        lengths = [float(stream.duration * stream.time_base) for stream in container.streams.audio]
        return SimpleNamespace(
            shape=(picture.width, picture.height, picture.average_rate, picture.frames),
            seconds=float(picture.duration * picture.time_base),
            sound_seconds=lengths[0] if lengths else None,
            tags=dict(container.metadata),
        )


def decoded(video):
    with av.open(str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def music(name="My song (final).mp3", seconds=2, times=(0.1,)):
    return sound_file(name, clicks(list(times), seconds), "libmp3lame")


def place(path):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def upscaler(path="4x tiny.safetensors"):
    return write_upscaler(place(path), TINY_COMPACT)


@pytest.fixture(scope="session")
def rife(tmp_path_factory):
    return write_rife(tmp_path_factory.mktemp("rife") / "rife_v4.26.safetensors")
