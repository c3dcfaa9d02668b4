"""Repeats and wildcards on the page."""

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.ui.app_state import AppState

SMALL = {"prompt": "a {red|blue} circle", "model": "demo", "size": "32x32", "frames": 5}


def test_a_repeated_job_is_queued_once_for_each_seed_with_its_own_draw():
    shared = AppState(Settings(device="cpu"), is_remote=True)
    shared.submit(Job(**SMALL, repeat=8, seed=1, wildcards=True))
    jobs = [entry.job for entry in shared.queue.entries("waiting")]
    assert sorted(job["seed"] for job in jobs) == list(range(1, 9))
    assert {job["prompt"] for job in jobs} == {"a red circle", "a blue circle"}
