"""Repeats, wildcards and grids on the page."""

from pathlib import Path

import pytest

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.queue.entry import Variants
from reelwright.ui.app_state import AppState
from reelwright.ui.tabs.compare import _variants

SMALL = {"prompt": "a {red|blue} circle", "model": "demo", "size": "32x32", "frames": 5}


@pytest.fixture
def shared():
    return AppState(Settings(device="cpu"), is_remote=True)


def test_a_repeated_job_is_queued_once_for_each_seed_with_its_own_draw(shared):
    shared.submit(Job(**SMALL, repeat=8, seed=1, wildcards=True))
    jobs = [entry.job for entry in shared.queue.entries("waiting")]
    assert sorted(job["seed"] for job in jobs) == list(range(1, 9))
    assert {job["prompt"] for job in jobs} == {"a red circle", "a blue circle"}


def test_ticked_and_typed_keys_are_queued_as_one_grid(shared):
    shared.submit(Job(**SMALL), _variants("precision", ["bf16"], "steps=2,3\n"))
    assert shared.queue.last_comparison().variants.sweep == {"precision": ["bf16"], "steps": ["2", "3"]}
    with pytest.raises(UserError, match="one key or two"):
        _variants("precision", [], "")


@pytest.mark.parametrize("key", ["image", "model", "preset", "loras", "wildcard_folder"])
def test_a_comparison_names_no_path(shared, key):
    with pytest.raises(UserError, match=f"cannot compare {key}"):
        shared.submit(Job(**SMALL), Variants(key=key, values=[str(Path.cwd())]))
