"""Trials in real child processes, on packages that are broken in the ways that users report."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from reelwright import Job
from reelwright.cli.main import commands
from reelwright.doctor import read_report, run_trials
from reelwright.job.settings import Settings
from reelwright.plan.machine import read_machine
from reelwright.runner import Runner
from shared.attention import registry
from shared.attention.modes import SPARSE, modes
from shared.attention.registry import load_backend
from shared.errors import Cancelled, UserError
from shared.kernels.plain import Encoding, Kernels
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.trial import child, kernels, run
from shared.trial.attention import try_attention
from shared.trial.verdicts import FUSED, INT8_MATMUL, KERNELS, Trials
from tests.attention.conftest import PACKAGES


def on_cpu():
    return Trials("cpu", "CPU", None, read_measurements())


ABORT = "import os, sys; print('operator registered twice', file=sys.stderr, flush=True); os.abort()"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a module that hides any real one of its name."""
    folder = tmp_path / "packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    for name in PACKAGES:
        monkeypatch.setitem(sys.modules, name, None)

    def write(name, source):
        (folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)  # forgets the folder's listing
        sys.modules.pop(name, None)

    return write


def verdict_in_this_process(folder, subject):
    child.main(str(folder), "cpu", subject)
    return json.loads((folder / "0.json").read_text())


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_an_import_that_raises_is_a_reason(package, tmp_path, error):
    package("flash_attn", f"raise {error}('undefined symbol')")
    assert verdict_in_this_process(tmp_path, "flash")["fault"] == f"{error}: undefined symbol"
    with pytest.raises(UserError, match=r"undefined symbol. Install a build of flash-attn"):
        load_backend("flash", torch.device("cpu"))


def test_a_broken_flash_gives_way_to_an_older_one(fake):
    fake("flash2")
    fake("flash4")
    sys.modules["flash_attn"].flash_attn_func = lambda q, k, v, **options: q
    del sys.modules["flash_attn.cute"].flash_attn_func
    assert load_backend("flash", torch.device("cpu")).name == "flash (flash-attn 2)"


@pytest.mark.parametrize("name", ["flash4", "xformers", "sage", "sage2", "sage3", "kitchen"])
def test_a_sound_package_passes(fake, name):
    subject = fake(name)
    verdict = try_attention(subject.mode, torch.device("cpu"), torch.bfloat16)
    assert 0 < verdict.error < subject.limit() and verdict.milliseconds > 0
    assert verdict.masked == (name if name in ("xformers", "kitchen") else "sdpa")


@pytest.mark.parametrize("result", ["q", "q * float('nan')", "q[0]"])
def test_a_wrong_result_fails(package, tmp_path, result):
    package("flash_attn", f"def flash_attn_func(q, k, v, **options): return {result}")
    assert "its result on keys with an offset" in verdict_in_this_process(tmp_path, "flash")["fault"]


def test_a_full_card_is_not_held_against_a_package(package, tmp_path):
    package("flash_attn", "raise RuntimeError('CUDA error: out of memory')")
    assert verdict_in_this_process(tmp_path, "flash") is None


@pytest.mark.parametrize("subject", KERNELS)
def test_kernels_are_judged_by_a_real_call(tmp_path, monkeypatch, subject):
    class Wrong(Kernels):
        def gelu(self, x, dtype):
            return self.quantise(x, dtype)

        def scaled_matmul(self, x, weight, bias, out, lora):
            return super().scaled_matmul(x, weight, None, out, lora)

    class ForgetsToRotate(Kernels):
        def gelu(self, x, encoding):
            return super().gelu(x, Encoding(encoding.dtype))._replace(rotation=encoding.rotation)

    class NoCompiler(Kernels):
        def add(self, *arguments):
            raise RuntimeError("Failed to find C compiler")

        scaled_matmul = add

    class UnpacksBackwards(Kernels):
        def unpack(self, packed, dtype):
            return super().unpack(packed, dtype).flip(1)

    faults = {Kernels: "None", Wrong: "is wrong", NoCompiler: "Failed to find C compiler"}
    faults[ForgetsToRotate] = "a GELU is wrong" if subject == INT8_MATMUL else "None"
    faults[UnpacksBackwards] = "weights in Q4_K is wrong" if subject == FUSED else "None"
    for stand_in, fault in faults.items():
        monkeypatch.setattr(kernels, "load_kernels", lambda fused, stand_in=stand_in: stand_in())
        assert fault in str(verdict_in_this_process(tmp_path, subject)["fault"])


@pytest.mark.slow
def test_doctor_lists_a_crash_and_an_added_mode_and_remembers(package, example_plugin, tmp_path, monkeypatch):
    package("xformers", ABORT)
    monkeypatch.chdir(tmp_path)
    machine = read_machine(Settings(device="cpu"))
    assert read_report(machine).attention[0].status == "not measured"
    result = CliRunner().invoke(commands, ["doctor", "--device", "cpu", "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    rows = {row["name"]: row for row in report["attention"]}
    assert (result.exit_code, report["auto"], list(rows)) == (0, "sdpa", list(modes()))
    assert {name: (row["backend"], row["masked"]) for name, row in rows.items() if row["status"] == "usable"} == {
        "sdpa": ("sdpa", "sdpa"),
        "int8": ("int8", "int8"),
        "flash": ("flash (torch)", "sdpa"),
        **{mode: (mode, "sdpa") for mode in SPARSE},
        example_plugin: ("textbook", "sdpa"),
    }
    assert rows["xformers"]["status"] == "broken" and "operator registered twice" in rows["xformers"]["reason"]
    assert rows["kitchen"]["status"] == "not installed" and "pip install" in rows["kitchen"]["remedy"]
    assert "xformers" not in sys.modules and run.STAGE in result.stderr

    asked = []
    monkeypatch.setattr("reelwright.doctor.measure", lambda trials, subjects, monitor: asked.append(subjects))
    assert "crashed the trial's process" in CliRunner().invoke(commands, ["doctor", "--device", "cpu"]).stdout
    run_trials(machine, Monitor(), again=True)
    assert asked == [["xformers"], ["sdpa", "int8", "flash", "xformers", *SPARSE, example_plugin]]
    package("xformers", "mended = True")
    assert on_cpu().verdict("xformers") is None and on_cpu().verdict("sdpa")


def test_an_explicit_mode_that_fails_its_first_call_stops_the_job_before_any_weight(package, tiny_wan, monkeypatch):
    package("sageattention", "def sageattn(*arguments, **options): assert False, 'SM89 kernel is not available'")
    monkeypatch.setattr("reelwright.catalogue.model.Model.files", lambda *arguments: pytest.fail("the job went on"))
    job = Job(model=str(tiny_wan), prompt="a cat", size="32x32", frames=1, attention="sage")
    with pytest.raises(UserError, match=r"SM89 kernel is not available. Run .* -m pip install sageattention"):
        Runner(Settings(device="cpu")).generate(job)
    assert on_cpu().verdict("sdpa") is None


def test_a_job_runs_its_trial_and_names_what_ran(package, tiny_wan, tmp_path):
    runner, stages = Runner(Settings(device="cpu", output_dir=str(tmp_path))), []
    job = Job(model=str(tiny_wan), prompt="a cat", size="32x32", frames=1, steps=1, attention="flash")
    assert "not measured" in runner.prepare(job).planned().notices[-1]
    result = runner.generate(job, Monitor(on_progress=lambda stage, done, total: stages.append(stage)))
    assert (result.attention, stages[0]) == ("flash (torch)", run.STAGE)
    assert not any("not measured" in notice for notice in result.notices)


def test_a_hang_is_ended_by_cancelling_or_by_the_timeout(package, monkeypatch):
    package("xformers", "import time; time.sleep(60)")
    with pytest.raises(Cancelled):
        run.measure(on_cpu(), ["xformers"], Monitor(is_cancelled=lambda: True))
    assert on_cpu().verdict("xformers") is None
    monkeypatch.setattr(run, "PATIENCE", 0.5)
    run.measure(on_cpu(), ["xformers"], Monitor())
    assert "did not end" in on_cpu().fault("xformers")


@pytest.mark.slow
def test_subjects_after_a_failure_get_a_fresh_process():
    run.measure(on_cpu(), ["no such mode", "sdpa"], Monitor())
    assert on_cpu().fault("no such mode") and on_cpu().verdict("sdpa").milliseconds > 0


def test_kernels_are_tried_beside_the_timed_modes_which_take_turns(package, monkeypatch):
    package("xformers", "")
    started, at_first, counts = [], [], []

    def start(command, **options):
        started.append(command[6:])
        return popen([sys.executable, "-c", "import time; time.sleep(0.3)"], **options)

    popen, monitor = subprocess.Popen, Monitor(on_progress=lambda stage, done, total: counts.append(done))
    monkeypatch.setattr(subprocess, "Popen", start)
    run.measure(on_cpu(), ["xformers", FUSED, "sdpa"], monitor, meanwhile=lambda: at_first.extend(started))
    assert at_first == [["sdpa"], [FUSED]] and started[2:] == [["xformers"]]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 3)


def test_the_report_and_the_plan_import_no_torch():
    code = (
        "import sys; from reelwright.runner import Runner; from reelwright.doctor import read_report;"
        "read_report(Runner().machine); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize("stands_in", ["0", "1"])
def test_auto_in_a_library_call_reads_the_trials_that_a_job_stored(monkeypatch, stands_in):
    monkeypatch.setenv("DISABLE_MMA_V3", stands_in)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    asked = []
    monkeypatch.setattr(registry, "measure_missing", lambda trials, *rest: asked.append(trials.card))
    monkeypatch.setattr(registry, "fastest", lambda trials, exact: "sdpa")
    monkeypatch.setattr(registry, "load_backend", lambda *arguments: None)
    registry._fastest(torch.device("cuda:0"))
    assert asked == [{"0": "NVIDIA H100", "1": "NVIDIA H100 (standing in for an RTX 30)"}[stands_in]]


@pytest.mark.gpu
def test_on_the_card_everything_installed_passes_and_auto_is_fast_with_or_without_sage():
    report = run_trials(read_machine(Settings()), Monitor())
    print(report.summary(), *report.table(), sep="\n")
    rows = {row.name: row for row in (*report.attention, *report.kernels)}
    assert [row for row in rows.values() if row.status == "broken" and "which is mode" not in row.reason] == []
    times = [row.milliseconds for row in report.attention if row.milliseconds and row.name not in ("sage3", *SPARSE)]
    assert rows[report.auto].milliseconds <= 1.05 * min(times)
    assert load_backend("auto", torch.device("cuda:0")).name == rows[report.auto].backend


@pytest.mark.slow
def test_a_job_never_imports_packages_that_it_did_not_choose(tmp_path):
    """Left to itself, diffusers would import these."""
    for name, version in {"flash_attn": "2.8.3", "xformers": "0.0.35", "sageattention": "2.2.0"}.items():
        (tmp_path / f"{name}.py").write_text("import os; os.abort()")
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    flags = ["--model", "demo", "--steps", "1", "--frames", "1", "--device", "cpu", "--output-dir", tmp_path / "out"]
    command = [sys.executable, Path(__file__).parents[2] / "wgp.py", "generate", "a red circle", *flags]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
