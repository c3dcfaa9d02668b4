"""What users have saved must open, with nothing lost, in every later release."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from reelwright import Job, output
from reelwright.job import files as job_files
from reelwright.job import settings
from reelwright.queue import database
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.runner import Runner

STORED = Path(__file__).parents[1] / "data" / "stored"


def stated(name):
    values = json.loads((STORED / name).read_text("utf-8"))
    assert values.pop("version") == 1
    return values


def test_every_format_has_a_sample_of_the_version_that_is_written():
    versions = {
        "settings-{}.json": settings.VERSION,
        "preset-{}.json": job_files.VERSION,
        "queue-{}.sqlite": database.VERSION,
        "video-{}.mp4": output.RECORD_VERSION,
        "frames-{}": output.RECORD_VERSION,
    }
    assert [name for name, version in versions.items() if not (STORED / name.format(version)).exists()] == []


def test_settings(home):
    home.mkdir(exist_ok=True)
    shutil.copy(STORED / "settings-1.json", home / "settings.json")
    assert settings.load_settings().model_dump(mode="json", exclude_unset=True) == stated("settings-1.json")


def test_a_preset(home):
    (home / "presets").mkdir(parents=True)
    shutil.copy(STORED / "preset-1.json", home / "presets" / "mine.json")
    assert job_files.read_preset("mine")[0].given() == stated("preset-1.json")


@pytest.mark.parametrize("name", ["video-1.mp4", "frames-1"])
def test_a_record_gives_its_job_again(cli, name):
    record = output.read_record(STORED / name)
    assert (record["version"], record["job"]["prompt"], record["job"]["seed"]) == (1, "a red circle, 红色", 2**64 - 1)
    status, [line] = cli("batch", STORED / name, "--dry-run")
    assert (status, {key: line["job"][key] for key in record["job"]}) == (0, record["job"])


def test_a_queue_shows_its_jobs_and_goes_on(home):
    (home / "queue").mkdir(parents=True)
    with closing(sqlite3.connect(shutil.copy(STORED / "queue-1.sqlite", home / "queue" / "queue.sqlite"))) as db:
        saved = [json.loads(job) for (job,) in db.execute("SELECT job FROM entries ORDER BY id")]
    queue, runner = Queue(), Runner(settings.Settings(device="cpu"))
    done, failed, cancelled, running, *_ = entries = [queue.get(id) for id in range(1, 7)]
    assert [runner.prepare(Job.parse(entry.job)).job.given() for entry in entries] == saved
    assert all(entry.status == entry.job["prompt"] for entry in (done, failed, cancelled, running))
    assert (done.output, done.all_notices) == ("outputs/a.mp4", ["A notice.", "Another."])
    assert (done.variants.values, done.made.table[1]) == (["sdpa", "int8"], ["sdpa", "exact"])
    assert (failed.error, running.progress.done, queue.is_paused()) == ("No space left.", 1, True)
    queue.pause(False)
    Lease(queue).recover()
    assert [Lease(queue).claim().job["prompt"] for _ in range(3)] == ["running", "sooner", "later"]


def test_a_queue_keeps_its_interruptions_holds_and_finishing(home):
    (home / "queue").mkdir(parents=True)
    shutil.copy(STORED / "queue-2.sqlite", home / "queue" / "queue.sqlite")
    interrupted, held, finishing = Queue().entries("waiting")
    assert interrupted.all_notices == ["It was interrupted at 1 of 2 (denoise)."]
    assert (held.title, held.held_until > 0) == ("held", True)
    assert (finishing.title, finishing.job) == ('Finish "video-1.mp4"', {"output_fps": 32})
