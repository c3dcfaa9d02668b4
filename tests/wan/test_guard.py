import re
from dataclasses import replace

import pytest

from reelwright import Job, guard
from reelwright.runner import Runner
from reelwright.settings import Settings
from shared.kernels.plain import Kernels
from shared.monitor import Monitor


@pytest.fixture
def run(tiny_wan, tmp_path, monkeypatch):
    """Runs in fp8 as a capable card would, whether the job asked for that or left it to auto."""
    monkeypatch.setattr(Runner, "_tried", lambda runner, task, monitor: task)  # or it would plan for the CPU again
    runner = Runner(Settings(device="cpu", output_dir=str(tmp_path)))

    def run(precision):
        job = Job(model=str(tiny_wan), prompt="a cat", size="32x32", frames=1, steps=1, precision=precision)
        fast = runner.prepare(job.model_copy(update={"precision": "fp8"})).plan
        return runner.run(replace(runner.prepare(job), plan=fast), Monitor())

    return run


@pytest.fixture
def broken_matmul(monkeypatch):
    calls = []
    monkeypatch.setattr(Kernels, "scaled_matmul", lambda *arguments: calls.append(None) or arguments[-1].normal_())
    return calls


def test_the_difference_is_measured_on_the_first_job_only(run, monkeypatch):
    (percent,) = re.findall(r"differs by ([\d.]+)%", " ".join(run("auto").notices))
    assert 1 < float(percent) < 10
    monkeypatch.delattr(guard, "difference")
    assert "precision fp8" in run("auto").plan


def test_auto_falls_back_from_garbage_on_every_job(run, broken_matmul):
    run("auto")
    broken_matmul.clear()
    result = run("auto")
    assert not broken_matmul
    assert "precision fp32" in result.plan
    assert any("gives garbage" in notice and "runs exactly" in notice for notice in result.notices)


def test_an_explicit_choice_is_kept_with_a_warning(run, broken_matmul):
    result = run("fp8")
    assert "precision fp8" in result.plan
    assert any("gives garbage" in notice for notice in result.notices)
