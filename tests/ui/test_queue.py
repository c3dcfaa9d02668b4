import json
import os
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
from reelwright.queue.database import VERSION
from reelwright.queue.entry import Made, Progress
from reelwright.queue.lease import Lease
from reelwright.queue.store import HOLD_SECONDS, Queue
from reelwright.queue.supervisor import Supervisor
from reelwright.queue.watch import watched
from shared.measurements import measurements_file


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


def test_a_job_that_is_being_edited_is_held_and_the_others_pass_it(queue, resolved, monkeypatch):
    saved, given_up, forgotten, other = ids = [queue.add(resolved(prompt)) for prompt in "abcd"]
    assert all(queue.hold(id).is_held for id in ids[:3])
    assert (Lease(queue).claim().id, Lease(queue).claim()) == (other, None)
    with pytest.raises(UserError, match="is running"):
        queue.hold(other)
    queue.release(given_up)
    queue.edit(saved, resolved("edited"))
    assert [Lease(queue).claim().title for _ in range(2)] == ["edited", "b"]
    assert Lease(queue).claim() is None
    later = time.time() + HOLD_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert Lease(queue).claim().id == forgotten


def test_several_jobs_are_queued_all_or_none(queue, resolved):
    for name in ("here.png", "gone.png"):
        Image.new("RGB", (32, 32)).save(name)
    jobs = [(resolved("a", image=name), [name]) for name in ("here.png", "gone.png")]
    Path("gone.png").unlink()
    with pytest.raises(UserError, match=r"gone\.png"):
        queue.add_all(jobs)
    assert (queue.counts(), list(queue.folder.glob("jobs/*"))) == ({}, [])
    assert [queue.get(id).notices for id in queue.add_all([jobs[0]] * 2)] == [["here.png"]] * 2


@pytest.mark.parametrize(("saved_step", "words"), [(8, "went on from step 8 of 30"), (0, "began again at step 1")])
def test_an_interrupted_job_says_so_and_where_it_went_on(queue, resolved, saved_step, words):
    id = queue.add(resolved("a"), ["From the plan."])
    (lease := Lease(queue)).claim()
    lease.report(Progress(stage="denoise", done=12, total=30))
    (lease := Lease(queue)).recover()
    lease.claim()
    with watched(lease, id) as monitor:
        monitor.notice("From the run.")
        until(lambda: "From the run." in queue.get(id).all_notices)
        monitor.progress("denoise", saved_step, 30)
        monitor.progress("denoise", saved_step + 1, 30)
    lease.finish("failed", error="No space left.")
    interrupted = "It was interrupted at 12 of 30 (denoise)."
    assert queue.get(id).all_notices == ["From the plan.", interrupted, "From the run.", f"It {words}."]
    queue.retry(id)
    assert queue.get(id).all_notices == ["From the plan."]


def test_the_queue_keeps_the_inputs_of_shots(queue, resolved, work):
    Image.new("RGB", (32, 32), "red").save("second.png")
    id = queue.add(resolved("a", shots=[{}, {"image": "second.png"}, {"seconds": 0.3}]))
    Path("second.png").unlink()
    work()
    assert queue.get(id).status == "done"
    assert [bool(shot.image) for shot in read_job(Path(queue.get(id).output)).shots] == [False, True, False]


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


@pytest.mark.parametrize("forget", [lambda queue, id: queue.clear(), Queue.remove], ids=["clear", "remove"])
def test_inputs_live_as_long_as_a_video_names_them(queue, resolved, work, forget):
    def is_kept_after(days):
        for folder in queue.folder.glob("jobs/*"):
            os.utime(folder, (0, folder.stat().st_mtime - days * 24 * 3600))
        work()
        return image.exists()

    Image.new("RGB", (32, 32), "red").save("start.png")
    id = queue.add(resolved("a", image="start.png"))
    work()
    video = Path(queue.get(id).output)
    image = Path(read_job(video).image)
    assert is_kept_after(400)
    forget(queue, id)
    assert is_kept_after(400) and image.read_bytes() == Path("start.png").read_bytes()

    Path("outputs/Best of May").mkdir()
    video = video.rename("outputs/Best of May/renamed.mp4")
    assert is_kept_after(400)
    Path("outputs").rename("unplugged")
    assert is_kept_after(400)
    Path("unplugged").rename("outputs")
    video.unlink()
    assert [is_kept_after(29), is_kept_after(2)] == [True, False]


@pytest.mark.parametrize("text", ['{"prompt": "a', "7", ""])
def test_a_damaged_row_fails_alone_and_only_if_its_job_is_lost(queue, resolved, work, text):
    ids = {column: queue.add(resolved(column)) for column in ("job", "variants", "notices", "progress", "made")}
    with queue.database.transaction() as db:
        for column, id in ids.items():
            db.execute(f"UPDATE entries SET {column} = ? WHERE id = ?", (text, id))
    assert len(queue.entries("waiting")) == 5
    work()
    assert [queue.get(id).status for id in ids.values()] == ["failed", "failed", "done", "done", "done"]
    assert "is damaged" in queue.get(ids["job"]).error
    queue.remove(ids["job"])
    queue.clear()
    assert queue.counts() == {"failed": 1}


@pytest.mark.parametrize("text", ["[]", "null", "", '{"durations": []}', "[" * 100_000], ids=len)
def test_damaged_measurements_stop_no_job(queue, resolved, work, text):
    measurements_file().parent.mkdir(parents=True, exist_ok=True)
    measurements_file().write_text(text)
    queue.add(resolved("a"))
    work()
    assert queue.counts() == {"done": 1}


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
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    for content, message in [(path.read_bytes(), f"format version {VERSION + 1}"), (b"junk" * 100, "move it away")]:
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
