"""Small videos with records, for the gallery's tests."""

import json
import os

import numpy as np

from shared.media.video import png_writer, write_mp4

SMALL = {"model": "demo", "size": "32x32", "frames": 5, "steps": 2, "fps": 16}


def record_of(prompt, **options):
    return json.dumps({"generator": "reelwright", "version": 1, "job": SMALL | {"prompt": prompt} | options})


def frames(size=(32, 32)):
    return [np.full((size[1], size[0], 3), 40 * number, np.uint8) for number in range(5)]


def add_video(path, prompt, written=None, **options):
    """Writes an mp4, or a folder of frames if the path has no suffix. With no prompt it has no record."""
    record = record_of(prompt, **options) if prompt else ""
    if path.suffix:
        write_mp4(path, frames(), (32, 32), 16, record)
    else:
        with png_writer(path, record) as write:
            for frame in frames((33, 31)):
                write(frame)
    if written is not None:
        os.utime(path, (written, written))
    return path


def add_many(folder, count):
    """Videos with the prompts "clip 000" and so on, of which that one is the oldest."""
    data = add_video(folder / "0.mp4", "clip ###").read_bytes()
    for number in range(count):
        (folder / f"{number}.mp4").write_bytes(data.replace(b"###", b"%03d" % number))
        os.utime(folder / f"{number}.mp4", (number, number))
