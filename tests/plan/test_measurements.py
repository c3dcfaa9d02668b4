"""The store of measurements, and a plan's independence of everything but its arguments."""

import json
import multiprocessing
import sys
from math import inf
from types import ModuleType

import pytest

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.describe import describe
from reelwright.plan.machine import Machine
from reelwright.plan.planner import make_plan
from reelwright.plan.time_estimate import record_times
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from shared.errors import UserError
from shared.measurements import (
    Duration,
    Verdict,
    forget,
    measurements_file,
    read_measurements,
    save_duration,
    save_error,
    save_verdict,
)
from shared.memory.plan import GIB, Budget

CARD = Machine("cuda:0", "RTX 4090", Budget(24 * GIB, 64 * GIB), (8, 9))
ONE_OF_EACH = [Verdict(milliseconds=11.0), Duration("a pass", 1000, 2.5), inf]


def save_one_of_each(attention="sdpa"):
    verdict, duration, error = ONE_OF_EACH
    save_verdict("a trial", verdict, attention)
    save_duration(duration, attention)
    save_error("a checkpoint", error, attention)


def saved():
    measurements = read_measurements()
    return [*measurements.verdicts.values(), *measurements.durations, *measurements.errors.values()]


def demo_task():
    return Runner(Settings(device="cpu")).prepare(Job(model="demo", prompt="a red circle"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: "null",
        lambda text: text[:50],
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: json.dumps(json.loads(text) | {"durations": []}),
        lambda text: text.replace(": 11.0,", ": [],"),
        lambda text: text.replace('"operations": 1000', '"operations": 0'),
        lambda text: text.replace(": 2.5", ": NaN"),
    ],
)
def test_a_damaged_file_only_costs_new_measurements(damage):
    save_one_of_each()
    measurements_file().write_text(damage(measurements_file().read_text()))
    assert saved() == []
    assert describe(demo_task().plan).time == "Time: not measured yet"
    save_one_of_each()
    assert saved() == ONE_OF_EACH


def test_every_kind_is_stale_after_an_upgrade(monkeypatch):
    save_one_of_each()
    monkeypatch.setattr("shared.measurements._common_software", lambda: "a newer torch")
    assert saved() == []
    slower = Duration("a pass", 1000, 9.0)
    save_duration(slower, "sdpa")
    assert saved() == [slower]


@pytest.mark.parametrize(("attention", "left"), [("sage3", []), ("sdpa", ONE_OF_EACH)])
def test_a_new_package_makes_only_its_own_modes_measurements_stale(monkeypatch, attention, left):
    save_one_of_each(attention)
    monkeypatch.setitem(sys.modules, "sageattn3", ModuleType("sageattn3"))
    assert saved() == left


def test_forgetting_one_kind_keeps_the_others():
    save_one_of_each()
    forget("errors")
    assert saved() == ONE_OF_EACH[:2]


def test_processes_that_save_at_once_lose_nothing():
    errors = {f"checkpoint {number}": number / 100 for number in range(24)}
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(save_error, [(key, error, None) for key, error in errors.items()], chunksize=1)
    assert read_measurements().errors == errors


def test_a_store_that_cannot_be_written_stops_a_trial_but_not_a_finished_job():
    plan = demo_task().plan
    measurements_file().mkdir(parents=True)
    with pytest.raises(UserError, match=r"measurements\.json.* cannot be written.*REELWRIGHT_HOME"):
        save_verdict("a trial", Verdict(), None)
    record_times(plan, {"denoise": 1.0, "decode": 1.0})
    assert saved() == []


def test_a_plan_depends_on_its_arguments_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", sys.modules.get("triton") or ModuleType("triton"))
    task = demo_task()
    snapshot = read_measurements()
    first = make_plan(task.job, task.model, CARD, snapshot)
    words = describe(first)

    record_times(first, {"denoise": 100.0, "decode": 5.0})
    read_trials(CARD).record("int8", Verdict("it crashed"))
    monkeypatch.setitem(sys.modules, "sageattention", ModuleType("sageattention"))
    monkeypatch.setitem(sys.modules, "triton", None)

    again = make_plan(task.job, task.model, CARD, snapshot)
    assert again == first
    assert describe(again) == words
    assert (first.backends.attention, first.backends.fused) == ("int8", True)
    informed = make_plan(task.job, task.model, CARD, read_measurements())
    assert (informed.backends.attention, informed.backends.fused) == ("sdpa", False)
