"""How a batch recognises its finished jobs, and the file stamps that it and the caches depend on."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from PIL import Image

from reelwright.batch import prepare
from reelwright.batch.finished import mark_of
from shared.files import exists, is_dir, is_file, stamp


def first_release_mark(job, random_seed, downloads):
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
