"""What each quality chooses, on a card that is only described."""

import sys
from types import ModuleType

import pytest

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.machine import Machine
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from shared.errors import UserError
from shared.measurements import Verdict
from shared.memory.plan import GIB, Budget


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", sys.modules.get("triton") or ModuleType("triton"))
    runner = Runner(Settings(device="cpu"))
    runner.machine = Machine("cuda:0", "A card", Budget(80 * GIB, 128 * GIB), (9, 0))
    return runner


def prepare(runner, **options):
    return runner.prepare(Job(**{"model": "wan2.1-t2v-1.3b", "prompt": "a"} | options))


@pytest.mark.parametrize(
    ("options", "attention", "cache"),
    [
        ({"quality": "exact"}, "sdpa", None),
        ({}, "int8", None),
        ({"quality": "Turbo"}, "sol+int8", "magcache"),
        ({"quality": "turbo", "cache": "none"}, "sol+int8", None),
        ({"quality": "turbo", "attention": "sdpa", "cache": "teacache"}, "sdpa", "teacache"),
        ({"quality": "turbo", "steps": 4}, "int8", None),
        ({"quality": "turbo", "size": "256x256", "frames": 17}, "int8", "magcache"),
        ({"quality": "turbo", "model": "wan2.2-fastwan-5b", "steps": 12}, "int8", None),
        ({"quality": "turbo", "model": "wan2.1-vace-14b"}, "sol+int8", None),
        ({"quality": "exact", "attention": "radial", "steps": 4}, "radial+sdpa", None),
        ({"attention": "sparge", "dense_steps": 0, "dense_layers": 0}, "sparge", None),
    ],
)
def test_only_turbo_takes_a_shortcut_unasked(runner, options, attention, cache):
    plan = prepare(runner, **options).plan
    assert (plan.attention, getattr(plan.workload.approximations.cache, "name", None)) == (attention, cache)


def test_a_failed_trial_leaves_turbo_dense_and_refuses_the_mode_by_name(runner):
    read_trials(runner.machine).record("sol", Verdict("it crashed"))
    task = prepare(runner, quality="turbo")
    assert task.plan.attention == "int8" and 'without "sol": it crashed' in " ".join(task.notices)
    with pytest.raises(UserError, match='"sol" cannot run: it crashed'):
        prepare(runner, attention="sol")


def test_the_footprint_counts_choices_of_blocks_and_a_residual(runner):
    def needed(**options):
        return prepare(runner, **options).plan.needs.to_denoise(32760, 1)

    assert needed(attention="sol") - needed() >= 12 * 512**2 * (4 + 1 + 2)
    assert needed(cache="magcache") - needed() >= 32760 * 1536 * 2
