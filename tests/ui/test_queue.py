import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import stand_in
from PIL import Image
from processes import until

from reelwright import UserError
from reelwright.job.settings import Settings
from reelwright.output import deliver, read_job
from reelwright.queue.entry import Made
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.supervisor import Supervisor


def working(queue):
    return Supervisor(queue, Settings(device="cpu"), stand_in.work)


def drained(queue):
    until(lambda: not queue.entries("waiting", "running"))


def waiting(queue):
    return [entry.job["prompt"] for entry in queue.entries("waiting")]


def test_jobs_are_moved_edited_cancelled_retried_and_paused(queue, resolved):
    a, b, c = (queue.add(resolved(prompt)) for prompt in "abc")
    queue.move(c, -100)
    queue.move(a, 1)
    assert waiting(queue) == ["c", "b", "a"]
    queue.edit(b, resolved("'); DROP TABLE entries; --"))
    seed = queue.get(c).job["seed"]
    queue.cancel(c)
    assert waiting(queue) == ["'); DROP TABLE entries; --", "a"]
    queue.retry(c)
    assert (waiting(queue)[-1], queue.get(c).job["seed"]) == ("c", seed)

    queue.pause(True)
    assert Lease(Queue()).claim() is None
    queue.pause(False)
    assert Lease(queue).claim().id == b
    for change in (queue.remove, queue.retry, lambda id: queue.move(id, 1), lambda id: queue.edit(id, resolved("x"))):
        with pytest.raises(UserError, match="is running"):
            change(b)
    with pytest.raises(UserError, match="no job"):
        queue.cancel(2**70)


def test_the_queue_keeps_its_own_inputs_until_the_job_is_removed(queue, resolved):
    Image.new("RGB", (32, 32), "red").save("start.png")
    pixels = Path("start.png").read_bytes()
    id = queue.add(resolved("a", image="start.png"))
    Path("start.png").unlink()
    first = Path(queue.get(id).job["image"])
    queue.edit(id, resolved("b", image=str(first)))
    second = Path(queue.get(id).job["image"])
    assert (first.exists(), second.read_bytes()) == (False, pixels)
    queue.cancel(id)
    queue.clear()
    assert not second.exists()


def test_a_job_that_cannot_be_copied_is_refused_and_leaves_nothing(queue, resolved, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    Image.new("RGB", (32, 32)).save("start.png")
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(UserError, match="No space left"):
        queue.add(resolved("a", image="start.png"))
    assert (queue.counts(), list(queue.folder.glob("jobs/*"))) == ({}, [])


def test_a_newer_or_damaged_queue_is_reported_and_left_alone(queue):
    path = queue.database.path
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    for content, message in [(path.read_bytes(), "format version 2"), (b"junk" * 100, "move it away")]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            Queue()
        assert path.read_bytes() == content


def test_a_job_outlives_one_crash_of_the_app_and_any_number_of_stops(queue, resolved):
    id = queue.add(resolved("a"))

    def interrupted(on_purpose=False):
        (lease := Lease(queue)).claim()
        if on_purpose:
            lease.record_shutdown()
        Lease(queue).recover()
        return queue.get(id).status

    assert [interrupted(), interrupted(True), interrupted(True), interrupted()] == [*["waiting"] * 3, "failed"]
    queue.retry(id)
    (lease := Lease(queue)).claim()
    lease.keep(Made(files=["a.mp4"], seconds=1))
    lease.record_crash("killed")
    Lease(queue).recover()
    assert queue.get(id).status == "waiting"  # finished work is never thrown away


def test_delivery_replaces_nothing_and_can_be_repeated(tmp_path):
    for name, text in {
        "made/a.mp4": "new",
        "out/a.mp4": "old",
        "made/b.1/0.png": "new",
        "out/b.1/0.png": "old",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for name in ("a.mp4", "b.1") * 2:
        deliver(Path("made", name), Path("out", name), repeatable=True)
    found = {file.as_posix(): file.read_text() for file in Path("out").rglob("*") if file.is_file()}
    assert found == {"out/a.mp4": "old", "out/a(2).mp4": "new", "out/b.1/0.png": "old", "out/b.1(2)/0.png": "new"}


def test_a_fault_or_a_death_fails_one_job_and_a_new_worker_goes_on(queue, resolved, runs):
    ids = [queue.add(resolved(prompt)) for prompt in ("a", "unreadable", "fault", "abort", "b")]
    with queue.database.transaction() as db:
        db.execute("UPDATE entries SET job = ? WHERE id = ?", (json.dumps({"from_the_future": 1}), ids[1]))
    with working(queue):
        drained(queue)
    entries = [queue.get(id) for id in ids]
    assert [entry.status for entry in entries] == ["done", "failed", "failed", "failed", "done"]
    for entry, cause in zip(entries[1:4], ["from_the_future", "CUDA error", "exit status 9"], strict=True):
        assert cause in entry.error
    a, fault, abort, b = (pid for pid, _ in runs())
    assert a == fault and len({fault, abort, b}) == 3


def test_cancel_stops_a_running_job_promptly_and_keeps_the_worker(queue, resolved, runs):
    long, short = queue.add(resolved("long", steps=1000)), queue.add(resolved("short"))
    with working(queue):
        progress = until(lambda: (progress := queue.get(long).progress) and progress.done >= 2 and progress)
        start = time.monotonic()
        queue.cancel(long)
        until(lambda: queue.get(long).status == "cancelled")
        seconds = time.monotonic() - start
        drained(queue)
    print(f"cancelled in {seconds:.2f} s")
    assert seconds < 3 < progress.seconds_left and progress.preview
    assert [file.absolute() for file in Path("outputs").iterdir()] == [Path(queue.get(short).output)]
    assert len({pid for pid, _ in runs()}) == 1


def test_a_full_disk_keeps_the_work_and_a_retry_only_saves_it(queue, resolved, runs, home):
    (home / "disk is full").touch()
    id = queue.add(resolved("a", name="../../{seed}", seed=7))
    with working(queue) as supervisor:
        drained(queue)
        error = queue.get(id).error
        assert "No space left" in error and list(Path("outputs").iterdir()) == []
        assert read_job(Path(error.split('kept at "')[1].split('"')[0])).prompt == "a"
        (home / "disk is full").unlink()
        supervisor.use(Settings(device="cpu", output_dir="elsewhere"))
        queue.retry_failed()
        drained(queue)
    assert Path(queue.get(id).output) == Path("elsewhere/7.mp4").absolute()
    assert len(runs()) == 1
