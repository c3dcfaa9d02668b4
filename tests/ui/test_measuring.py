"""The Settings tab's measurements never share the card with a job."""

import threading

import pytest
from filelock import FileLock, Timeout
from processes import until

from reelwright import UserError
from reelwright.job.settings import Settings
from reelwright.ui import measuring
from reelwright.ui.app_state import AppState


@pytest.fixture
def app():
    return AppState(Settings(device="cpu"), is_remote=False)


@pytest.fixture
def worker(app):
    """The lock that a living worker holds."""
    with FileLock(app.queue.folder / "worker.lock") as lock:
        yield lock


def test_a_measurement_waits_for_the_worker_and_keeps_the_next_one_out(app, worker, monkeypatch, spy):
    started, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(measuring, "run_trials", lambda *_, again: (started.set(), may_end.wait()))
    requests = spy(app.supervisor, "retire_worker")
    measurer = measuring.Measurer(app)
    measurer.start_trials()
    until(lambda: len(requests) > 1)
    assert not started.is_set() and "Waiting for the card" in measurer.activity.progress_bar()
    with pytest.raises(UserError, match="being measured already"):
        measurer.start_bench()

    worker.release()
    until(started.is_set)
    with pytest.raises(Timeout):
        worker.acquire(timeout=0)
    may_end.set()
    until(lambda: not measurer.activity.is_running)
    worker.acquire(timeout=0)


def test_a_measurement_that_waits_can_be_cancelled(app, worker):
    measurer = measuring.Measurer(app)
    measurer.start_bench()
    measurer.stop()
    until(lambda: not measurer.activity.is_running)
    assert measurer.activity.was_cancelled and measurer.report == ""
