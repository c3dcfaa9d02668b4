"""The whole way to a clip that can be published: shots from a photo, smooth, at delivery size, with music."""

import json
import math
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.media.inputs import load_video
from shared.monitor import Monitor
from tests.finishing.finishing_files import SMALL, music, probe
from tests.media.sound_files import click_times, played

# A direction for each window of each shot. In one direction alone, the circle would soon leave the picture.
MOVES = ["down down up up down", "up down down up down", "down up down down up"]


def photo(name):
    """A red circle on the demo's dark ground, in a phone's shape."""
    image = Image.new("RGB", (900, 1600), (24, 24, 32))
    ImageDraw.Draw(image).circle((450, 500), 190, (230, 50, 50))
    image.save(name)
    return name


@pytest.mark.parametrize(
    ("seconds", "size", "options"),
    [
        (0.5, (108, 192), {"size": "32x48", "steps": 2}),
        pytest.param(5, (1080, 1920), {"size": "80x144", "steps": 6}, marks=pytest.mark.slow),
    ],
)
def test_three_shots_from_a_photo_become_one_finished_file(cli, seconds, size, options):
    total = 3 * seconds
    beats = [0.1, total / 2, total - 0.1]
    prompts = [[f"a red circle moving {move}" for move in moves.split()] for moves in MOVES]
    shots = [{"window_prompts": texts[: math.ceil(seconds)], "seconds": seconds} for texts in prompts]
    job = {
        "model": "demo",
        "seed": 1,
        "image": photo("IMG_0042.JPG"),
        "shots": [shots[0], shots[1], shots[2] | {"cut": True}],
        "output_fps": 32,
        "output_size": "{}x{}".format(*size),
        "audio": music(seconds=total + 3, times=[*beats, total + 1]),
    }
    Path("clip.json").write_text(json.dumps(job | options))
    status, [line] = cli("batch", "clip.json")
    assert (status, line["error"]) == (0, None)
    assert [path.name for path in Path("outputs").iterdir()] == [Path(line["output"]).name]
    assert probe(line["output"]).shape == (*size, 32, 32 * total)
    samples, picture_seconds, sound_seconds = played(line["output"])
    assert (picture_seconds, sound_seconds) == pytest.approx((total, total), abs=1 / 32)
    assert click_times(samples) == pytest.approx(beats, abs=1 / 32)
    is_red = np.abs(load_video(line["output"], 4, (90, 160)).astype(int) - (230, 50, 50)).max(axis=-1) < 60
    assert is_red[[0, round(8 * seconds)], 50, 45].all(), "the clip and its cut start from the photo"
    if seconds == 5:  # in two steps at the small size, the demo cannot keep its circle
        assert is_red.any(axis=(1, 2)).all(), "the circle is always in the picture"


def test_finishing_holds_no_more_frames_for_50_seconds_than_for_5(grey_renderer):
    runner = Runner(Settings(device="cpu"))
    options = {"frames": None, "fps": 1, "output_fps": 2, "interpolator": "ffmpeg", "output_size": "96x96"}
    runner.generate(Job.parse(SMALL | options | {"seconds": 1}))  # so that no import is traced

    def peak(seconds):
        task = runner.prepare(Job.parse(SMALL | options | {"seconds": seconds, "size": "64x64"}))
        tracemalloc.start()
        try:
            runner.run(task, Monitor())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50) < peak(5) + 10 * 64 * 64 * 3  # the 50 seconds have about 45 more frames


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux gives it")
def test_a_real_jobs_peak_memory_is_flat_from_5_to_50_seconds():
    from benchmarks.long_clip import peak_mib

    assert peak_mib(50, "360x640") < 1.1 * peak_mib(5, "360x640")  # holding the frames would take 1 GiB more
