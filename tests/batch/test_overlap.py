"""One video is written while the next job renders, in a batch and in the queue."""

import errno
import json
from pathlib import Path
from threading import Event

import pytest
from click.testing import CliRunner

from reelwright import Job
from reelwright.cli.main import commands
from reelwright.job.settings import Settings
from reelwright.output import ClipWriter, frames_that_may_wait, read_job
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.runner import Runner
from shared.background import Background
from shared.memory.plan import MIB

SMALL = {"model": "demo", "size": "32x32", "frames": 5, "seed": 1}
PATIENCE = 20  # seconds


@pytest.fixture
def held_back(grey_renderer, monkeypatch):
    """The video of the prompt "a" cannot be finished until the job "b" renders. Both then do what they are given."""

    def held_back(in_saving=lambda: None, in_rendering=lambda: None):
        next_has_begun = Event()
        finish = ClipWriter.finish

        def late_finish(clip):
            if clip._job.prompt == "a":
                assert next_has_begun.wait(PATIENCE)
                with clip._writing():
                    in_saving()
            finish(clip)

        def paint(job, monitor):
            if job.prompt == "b":
                next_has_begun.set()
                in_rendering()
            return 128

        monkeypatch.setattr(ClipWriter, "finish", late_finish)
        grey_renderer.paint = paint

    monkeypatch.setattr(Runner, "_run_trials", lambda self, task, monitor: task)
    return held_back


def raising(error):
    def work():
        raise error

    return work


def batch_of(prompts):
    Path("night.json").write_text(json.dumps([SMALL | {"prompt": prompt} for prompt in prompts]))
    result = CliRunner().invoke(commands, ["batch", "night.json", "--json", "--device", "cpu"])
    return [json.loads(line) for line in result.stdout.splitlines()]


def queue_of(prompts):
    settings, queue = Settings(device="cpu"), Queue()
    ids = [queue.add(Runner(settings).prepare(Job(**SMALL, prompt=prompt)).job) for prompt in prompts]
    lease = Lease(queue)
    worker = QueueWorker(lease, settings)
    while entry := lease.claim():
        worker.start(entry)
    worker.wait()
    return [{"status": entry.status, "output": entry.output, "error": entry.error} for entry in map(queue.get, ids)]


@pytest.mark.parametrize("run", [batch_of, queue_of])
def test_the_next_job_renders_before_the_last_video_is_saved(held_back, run):
    held_back()
    assert [read_job(Path(line["output"])).prompt for line in run("abc")] == ["a", "b", "c"]


@pytest.mark.parametrize("run", [batch_of, queue_of])
def test_a_video_that_cannot_be_saved_fails_its_own_job_only(held_back, run, home):
    held_back(in_saving=raising(OSError(errno.ENOSPC, "No space left on device")))
    lines = run("abc")
    assert [line["status"] for line in lines] == ["failed", "done", "done"]
    assert "Free some space" in lines[0]["error"]
    assert not list(home.glob("unsaved/*"))


def test_ctrl_c_in_the_next_job_still_saves_and_reports_the_last_video(held_back):
    held_back(in_rendering=raising(KeyboardInterrupt()))
    (line,) = batch_of("abc")
    assert read_job(Path(line["output"])).prompt == "a"


@pytest.mark.parametrize("size", [(32, 32), (832, 480), (1280, 720), (3840, 2160)])
def test_the_frames_that_wait_take_about_100_mb_at_most(size):
    assert 0 < frames_that_may_wait(size) * 3 * size[0] * size[1] < 120 * MIB


def test_a_background_thread_makes_no_call_after_one_that_failed():
    made, go = [], Event()
    thread = Background("test", backlog=3)
    for work in (go.wait, raising(ValueError("first")), lambda: made.append("late")):
        thread.submit(work)
    go.set()
    with pytest.raises(ValueError, match="first"), thread:
        pass
    assert made == []
