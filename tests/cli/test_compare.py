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
    return compare(Runner(Settings(device="cpu")), job, {key: values}, monitor or Monitor())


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
        ("steps", list(range(1, 40)), JOB, "a grid holds 36"),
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
    assert (
        cli("compare", *FLAGS)
        == cli("compare", *FLAGS, "--attention", "a,b", "--precision", "c,d", "--sweep", "steps=1")
        == (2, [])
    )
    table = CliRunner().invoke(commands, ["compare", *FLAGS, "--attention", "int8"]).stdout.splitlines()
    assert table[2].startswith("int8 (ran sdpa)")  # the stand-in engine always says sdpa
    assert table[3].startswith("Side by side: ")


def grid_frames(line):
    with av.open(line["side_by_side"]) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def test_two_keys_make_a_table_in_which_a_failed_run_keeps_its_place(cli, grey_renderer):
    grey_renderer.paint = lambda job, monitor: 40 * job.steps + 20 * job.shift if job.steps * job.shift != 2 else 1 / 0
    status, lines = cli("compare", *FLAGS, "--name", "x", "--sweep", "steps=1,3", "--sweep", "shift=1,2,3")
    assert (status, lines[3]["value"], lines[3]["values"]) == (1, "steps 3, shift 1", {"steps": 3, "shift": 1})
    assert (len({line["job"]["seed"] for line in lines}), Path(lines[3]["output"]).name) == (1, "x_steps-3_shift-1.mp4")
    assert lines[2]["psnr"] == pytest.approx(20 * math.log10(255 / 40))
    frame = grid_frames(lines[0])[0]
    assert frame.shape == (2 * 280, 3 * 256, 3)
    assert frame[152::280, 128::256, 0] == pytest.approx(np.array([[60, 0, 100], [140, 160, 180]]), abs=3)
    assert all(frame[top : top + 24, left : left + 256].max() > 150 for top in (0, 280) for left in (0, 256, 512))


def test_runs_of_other_shapes_and_lengths_share_a_grid_without_a_psnr(cli, grey_renderer):
    sweeps = ["--sweep", "size=64x32,32x32", "--sweep", "frames=5,9"]
    status, lines = cli("compare", "a", "--model", "demo", "--device", "cpu", *sweeps)
    assert (status, [line["psnr"] for line in lines[1:]]) == (0, [None] * 3)
    frames = grid_frames(lines[0])
    assert len(frames) == 9
    assert frames[-1][[90, 240], 10, 0] == pytest.approx([128, 0], abs=3)  # a square is not stretched over its tile


def test_a_finishing_key_is_compared_on_the_finished_frames(cli, grey_renderer):
    _, lines = cli(
        "compare", *FLAGS, "--frames", 5, "--interpolator", "ffmpeg", "--sweep", "output_fps=16,32", "--fps", 16
    )
    assert len(grid_frames(lines[0])) == 10


def test_kernels_are_compiled_in_a_warm_up_that_is_not_timed_and_saves_nothing(grey_renderer, monkeypatch):
    steps = []

    def paint(job, monitor):
        monitor.progress("denoise", 0, job.steps)
        for step in range(1, job.steps + 1):
            is_compiled = any(precision == job.precision for precision, _ in steps)
            monitor.seconds["denoise"] = monitor.seconds.get("denoise", 0) + (1 if is_compiled else 100)
            steps.append((job.precision, step))
            monitor.progress("denoise", step, job.steps)
        return 128

    grey_renderer.paint = paint
    monkeypatch.setattr("reelwright.compare._compiles", lambda task: True)
    comparison = compare(Runner(Settings(device="cpu")), JOB, {"precision": ["bf16"], "shift": [1, 2]}, Monitor())
    assert [row.seconds for row in comparison.rows] == [2] * 4
    assert (len(steps), len(list(Path("outputs").iterdir()))) == (4 * 2 + 2, 4 + 1)
