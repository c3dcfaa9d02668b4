"""How a batch recognises its finished jobs, and the file stamps that it and the caches depend on."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from PIL import Image

from reelwright.batch import prepare
from reelwright.batch.finished import mark_of
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.cli.main import commands
from shared.files import exists, is_dir, is_file, stamp
from shared.folders import DEFAULTS


def first_release_mark(job, random_seed, downloads, stamp_of=None):
    """The mark as the first release stored it in videos."""

    def stamped(path):
        stat = Path(path).stat()
        return f"{path} {stat.st_size} {stat.st_mtime_ns}"

    ignored = {"preset", "seed"} if random_seed else {"preset"}
    options = job.with_paths(stamped).model_dump(exclude=ignored, exclude_defaults=True)
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:32]


@pytest.fixture
def frames():
    folder = Path("Straße 1").absolute()
    folder.mkdir()
    for index in range(5):
        Image.new("RGB", (32, 32), "red").save(folder / f"{index:05}.png")
    return folder


@pytest.fixture
def run_batch(cli, grey_renderer):
    """Runs a batch of one job, and returns its status."""

    def run(**options):
        job = {"model": "demo", "prompt": "x", "size": "32x32", "frames": 5} | options
        Path("jobs.json").write_text(json.dumps(job, default=str))
        _, [line] = cli("batch", "jobs.json")
        return line["status"]

    return run


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize(("key", "name"), [("image", "00000.png"), ("video", "")])
def test_a_batch_that_the_first_release_finished_is_skipped(run_batch, frames, monkeypatch, key, name, seed):
    options = {key: frames / name, "seed": seed}
    monkeypatch.setattr(prepare, "mark_of", first_release_mark)
    assert run_batch(**options) == "done"
    monkeypatch.setattr(prepare, "mark_of", mark_of)
    assert run_batch(**options) == "skipped"


def test_a_frame_that_is_edited_in_its_folder_makes_the_job_run_again(run_batch, frames):
    assert [run_batch(video=frames), run_batch(video=frames)] == ["done", "skipped"]
    Image.effect_noise((32, 32), 50).save(frames / "00002.png")
    assert run_batch(video=frames) == "done"


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder"])
def test_a_video_is_made_again_once_its_own_model_has_other_weights(run_batch, cli, part):
    model = Path(shutil.copytree(DEFAULTS / "demo", "Mein Modell")).absolute()
    assert [run_batch(model=model), run_batch(model=model)] == ["done", "skipped"]
    weights = next((model / part).glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    _, [line] = cli("batch", "jobs.json")
    assert (line["status"], "was made from other weights" in line["notices"][-1]) == ("done", True)
    assert run_batch(model=model) == "skipped"


def test_a_video_whose_record_has_no_weights_is_skipped(run_batch, monkeypatch):
    model = Path(shutil.copytree(DEFAULTS / "demo", "mine")).absolute()
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "weight_marks", lambda model: None)
        assert run_batch(model=model) == "done"
    assert run_batch(model=model) == "skipped"


@pytest.mark.parametrize(
    ("format", "file", "bytes_left"),
    [("mp4", "", -1), ("mp4", "", -40), ("png", "00004.png", -1), ("png", "00002.png", 0), ("png", "00004.png", None)],
)
def test_a_video_that_is_cut_short_is_made_again(run_batch, cli, format, file, bytes_left):
    assert run_batch(format=format) == "done"
    [video] = Path("outputs").iterdir()
    if bytes_left is None:
        (video / file).unlink()
    else:
        (video / file).write_bytes((video / file).read_bytes()[:bytes_left])
    _, [line] = cli("batch", "jobs.json")
    assert (line["status"], line["notices"][-1]) == ("done", f'"{video.name}" is cut short, so the job is made again.')
    assert run_batch(format=format) == "skipped"


@pytest.fixture
def interrupted(grey_renderer):
    """Runs a command that gets Ctrl+C in the job "stop", and returns the last seed that it showed."""

    def run(*arguments):
        grey_renderer.faults["stop"] = KeyboardInterrupt()
        result = CliRunner().invoke(commands, [*arguments, "--size", "32x32", "--device", "cpu"])
        grey_renderer.faults.clear()
        assert result.exit_code == 130
        return [int(line[5:]) for line in result.stderr.splitlines() if line.startswith("Seed ")][-1]

    return run


def test_a_batch_shows_a_drawn_seed_and_keeps_it_until_the_job_is_done(interrupted, cli):
    Path("prompts.txt").write_text("first\nstop\nlast\n")
    seed = interrupted("batch", "prompts.txt")
    assert interrupted("batch", "prompts.txt") == seed
    _, lines = cli("batch", "prompts.txt", "--size", "32x32")
    assert ([line["status"] for line in lines], lines[1]["job"]["seed"]) == (["skipped", "done", "done"], seed)
    Path(lines[1]["output"]).unlink()
    assert cli("batch", "prompts.txt", "--size", "32x32")[1][1]["job"]["seed"] != seed


def test_a_sweep_that_was_stopped_in_its_first_job_keeps_its_one_seed(interrupted, cli):
    Path("jobs.json").write_text(json.dumps({"prompt": "stop", "sweep": {"steps": [2, 3]}}))
    seed = interrupted("batch", "jobs.json")
    assert [line["job"]["seed"] for line in cli("batch", "jobs.json", "--size", "32x32")[1]] == [seed, seed]


def test_generate_shows_its_seed_and_draws_another_next_time(interrupted):
    assert interrupted("generate", "stop") != interrupted("generate", "stop")


def test_a_batch_never_takes_the_seed_of_one_that_still_runs():
    task = SimpleNamespace(mark="0a1b", job=SimpleNamespace(seed=7))
    with UnfinishedSeeds() as running:
        running.keep(task)
        with UnfinishedSeeds() as other:
            assert other.take(task.mark) is None
    with UnfinishedSeeds() as first, UnfinishedSeeds() as second:
        assert [first.take(task.mark), second.take(task.mark)] == [7, None]


def test_a_stamp_keeps_the_form_that_stored_keys_hold(tmp_path):
    folder = tmp_path / "model"
    (folder / "nested").mkdir(parents=True)
    for name, content in [("b.bin", b"12345"), ("a.json", b"{}")]:
        (folder / name).write_bytes(content)
        os.utime(folder / name, ns=(0, 2_000_000_000))
    first = f"({str(folder / 'a.json')!r}, 2, 2000000000)"
    second = f"({str(folder / 'b.bin')!r}, 5, 2000000000)"
    assert repr(stamp(folder / "a.json")) == f"[{first}]"
    assert repr(stamp(folder)) == f"[{first}, {second}]"


@pytest.mark.parametrize("check", [is_file, is_dir, exists])
def test_a_name_that_is_too_long_is_simply_not_there(check):
    assert check("a prompt given in the wrong place " * 200) is False
