"""The accuracy check's choices. The CPU stands in for a card, with `auto` made to mean what each test says."""

import re
from dataclasses import replace

import pytest
import torch

from models.wan import runtime
from models.wan.fidelity import difference
from reelwright import Job, runner
from reelwright.doctor import run_trials
from reelwright.job.settings import Settings
from reelwright.plan import planner
from reelwright.plan.backends import choose
from reelwright.render.accuracy_check import AccuracyCheck
from shared.execution import Execution
from shared.kernels.int8_attention import twin
from shared.kernels.plain import FP8, Kernels
from shared.monitor import Monitor
from tests.weights import writers


@pytest.fixture
def auto(monkeypatch):
    meaning = {"attention": "sdpa", "precision": "fp8", "rival": None}

    def as_on_a_card(job, machine, measurements):
        backends = choose(job, machine, measurements)
        if job.attention == "auto":
            backends = replace(backends, attention=meaning["attention"])
        if job.precision == "auto":
            backends = replace(backends, precision=meaning["precision"], rival=meaning["rival"])
        return backends

    for module in (planner, runner):
        monkeypatch.setattr(module, "choose", as_on_a_card)
    return meaning


@pytest.fixture
def machine_runner(tmp_path):
    return runner.Runner(Settings(device="cpu", output_dir=str(tmp_path)))


@pytest.fixture
def run(tiny_wan, auto, machine_runner):
    def run(model=tiny_wan, **options):
        return machine_runner.generate(
            Job(model=str(model), prompt="a cat", size="32x32", frames=1, steps=1, **options)
        )

    return run


@pytest.fixture
def break_matmul(monkeypatch):
    def break_matmul(*types):
        def scaled_matmul(kernels, x, weight, bias, out, lora=None):
            return out.normal_() if x.data.dtype in types else sound(kernels, x, weight, bias, out, lora)

        monkeypatch.setattr(Kernels, "scaled_matmul", scaled_matmul)

    sound = Kernels.scaled_matmul
    return break_matmul


def percentages(result):
    return [float(percent) for percent in re.findall(r"differs by ([\d.]+)%", " ".join(result.notices))]


def test_a_path_is_measured_once_and_again_after_an_upgrade_or_doctor(run, machine_runner, monkeypatch):
    (percent,) = percentages(run())
    assert 1 < percent < 10
    again = run()
    assert "precision fp8" in again.plan and not percentages(again)
    monkeypatch.setattr("shared.measurements._common_software", lambda: "a newer Triton")
    assert percentages(run())
    monkeypatch.setattr("reelwright.doctor.measure", lambda *arguments: None)
    run_trials(machine_runner.machine, Monitor())
    assert not percentages(run())
    run_trials(machine_runner.machine, Monitor(), again=True)
    assert percentages(run())


@pytest.mark.parametrize(("broken", "precision"), [([FP8], "int8"), ([FP8, torch.int8], "fp32")])
def test_auto_steps_down_only_as_far_as_it_must_on_every_job(run, auto, break_matmul, spy, broken, precision):
    auto["attention"] = "int8"
    break_matmul(*broken)
    first = run()
    measured, opened = spy(runtime, "difference"), spy(runtime, "LoadedTransformer")
    for result in (first, run()):
        assert f"attention int8, precision {precision}" in result.plan
        assert any("too inaccurate" in notice and "runs instead" in notice for notice in result.notices)
    assert not measured and not opened  # the second job finds the first one's blocks


def test_broken_attention_does_not_cost_the_8_bit_linears(run, auto, monkeypatch):
    auto["attention"] = "int8"
    monkeypatch.setattr(twin, "attend", lambda q, *arguments: (torch.full_like(q, torch.nan), None))
    assert "attention sdpa, precision fp8" in run().plan


def test_the_check_converts_weights_with_the_jobs_own_kernels(run, monkeypatch):
    def measure(fast, execution, exact, text):
        converters.append((execution.kernels, fast.sources[0].kernels, exact.sources[0].kernels))
        return 0.01

    converters = []
    monkeypatch.setattr(runtime, "difference", measure)
    run()
    ((jobs, fast, exact),) = converters
    assert fast is jobs and exact is not jobs


def test_an_explicit_choice_is_kept_with_a_warning(run, break_matmul):
    break_matmul(FP8)
    result = run(precision="fp8")
    assert "precision fp8" in result.plan
    assert any("too inaccurate" in notice and 'Leave precision at "auto"' in notice for notice in result.notices)


@pytest.mark.parametrize(("planned", "rival"), [("fp8", "int8"), ("int8", "fp8")])
def test_of_two_equally_fast_precisions_the_more_accurate_runs(run, auto, planned, rival):
    auto.update(precision=planned, rival=rival)
    result = run()
    assert "precision int8" in result.plan and len(percentages(result)) == 2
    assert any("more accurate" in notice for notice in result.notices) == (planned == "fp8")


def test_the_worse_of_two_experts_decides(tiny_wan, auto, machine_runner, tmp_path, monkeypatch):
    task = machine_runner.prepare(Job(model=str(tiny_wan), prompt="a cat", size="32x32", frames=1))
    high, low = tmp_path / "high.safetensors", tmp_path / "low.safetensors"
    for file in (high, low):
        file.touch()

    def measure(self, plan, checkpoint, text):
        return 0.3 if (checkpoint, plan.backends.precision) == (low, "fp8") else 0.03

    monkeypatch.setattr(AccuracyCheck, "_measure", measure)
    checked = AccuracyCheck(task.job, task.model, None, [high, low], Monitor()).check(task.plan, torch.zeros(1))
    assert checked.backends.precision == "int8"


@pytest.mark.parametrize("kind", ["int8-rotated", "int8", "fp8", "nvfp4", "convrot_w4a4"])
def test_a_quantised_file_is_compared_with_its_own_values(tmp_path, kind):
    """Four bits cost a weight 10 % or more, which is not the fast path's doing."""
    path = tmp_path / "model.safetensors"
    writers.marked(path, writers.random_weights(), [kind])
    error = difference(writers.load(path, "int8"), Execution(), writers.load(path, "fp32"), torch.randn(7, 32))
    assert 0 < error < 0.03
