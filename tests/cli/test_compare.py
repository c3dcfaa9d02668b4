import math
from pathlib import Path

import av
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from reelwright import Job, UserError
from reelwright.cli.main import commands
from reelwright.compare import compare
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.errors import Cancelled
from shared.monitor import Monitor

JOB = Job(prompt="a red circle", model="demo", size="32x32", frames=5, steps=2)
FLAGS = ["a red circle", "--model", "demo", "--size", "32x32", "--device", "cpu"]


def run(key, values, job=JOB, monitor=None):
    return compare(Runner(Settings(device="cpu")), job, key, values, monitor or Monitor())


def pixels(row):
    return np.stack([Image.open(file) for file in sorted(row.result.output.glob("*.png"))]).astype(float)


def test_figures_are_against_the_exact_run_of_the_same_seed():
    comparison = run("attention", ["INT8", "sage3", "auto", "int8"], JOB.model_copy(update={"format": "png"}))
    exact, int8, absent, auto = comparison.rows
    assert [row.value for row in comparison.rows] == ["sdpa", "int8", "sage3", "auto"]
    assert (absent.result.status, absent.psnr, "sage3" in absent.result.error) == ("failed", None, True)
    assert exact.result.job.seed == int8.result.job.seed
    assert (int8.result.attention, auto.psnr) == ("int8", math.inf)
    assert int8.psnr == pytest.approx(10 * math.log10(255**2 / np.mean((pixels(int8) - pixels(exact)) ** 2)))
    assert (int8.seconds, int8.peak_memory > 2**20) == (int8.result.seconds["denoise"], True)
    with av.open(comparison.video) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert (len(frames), frames[0].shape) == (5, (24 + 256, 3 * 256, 3))
    for place, row in enumerate([exact, int8, auto]):
        tile = frames[2][:, place * 256 : (place + 1) * 256]
        assert tile[:24].max() > 200  # the label
        assert np.abs(np.asarray(Image.fromarray(tile[24:]).resize((32, 32))) - pixels(row)[2]).mean() < 8


def test_the_others_stand_when_the_exact_run_fails(grey_renderer):
    grey_renderer.paint = lambda job, monitor: 128 if job.precision != "fp32" else 1 / 0
    comparison = run("precision", ["bf16"])
    rows = [(row.value, row.result.status, row.psnr) for row in comparison.rows]
    assert rows == [("fp32", "failed", None), ("bf16", "done", None)]
    assert comparison.video.exists()


def test_cancelling_stops_the_whole_comparison():
    with pytest.raises(Cancelled):
        run("precision", ["bf16"], monitor=Monitor(is_cancelled=lambda: True))
    assert list(Path("outputs").iterdir()) == []


@pytest.mark.parametrize(
    ("key", "values", "job", "message"),
    [
        ("attention", ["sdpa", "itn8"], JOB, 'Did you mean "int8"'),
        ("attention", [" "], JOB, "at least one"),
        ("steps", ["2"], JOB, "cannot be compared"),
        ("attention", ["int8"], Job(model="demo"), "no prompt"),
    ],
)
def test_a_bad_request_runs_nothing(grey_renderer, key, values, job, message):
    with pytest.raises(UserError, match=message):
        run(key, values, job)
    assert grey_renderer.prompts == []


def test_the_command(cli, grey_renderer):
    status, lines = cli("compare", *FLAGS, "--precision", "fp32,bf16", "--attention", "sdpa")
    assert (status, [(line["value"], line["identical"]) for line in lines]) == (0, [("fp32", True), ("bf16", True)])
    assert Path(lines[1]["side_by_side"]).exists()
    assert [line["status"] for line in cli("compare", *FLAGS, "--attention", "int8", "--dry-run")[1]] == ["planned"] * 2
    assert cli("compare", *FLAGS) == cli("compare", *FLAGS, "--attention", "a,b", "--precision", "c,d") == (2, [])
    table = CliRunner().invoke(commands, ["compare", *FLAGS, "--attention", "int8"]).stdout.splitlines()
    assert table[2].startswith("int8 (ran sdpa)")  # the stand-in engine always says sdpa
    assert table[3].startswith("Side by side: ")
