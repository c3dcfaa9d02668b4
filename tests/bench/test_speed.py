"""The part of `bench` that needs no model."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from pydantic import TypeAdapter

from reelwright.bench import execution, speed
from reelwright.bench.markdown import markdown
from reelwright.bench.report import report_on
from reelwright.bench.speed import measure_speed
from reelwright.bench.workload import Request, workload_for
from reelwright.job.settings import Settings
from reelwright.plan.machine import Machine, read_machine
from reelwright.plan.trials import read_trials
from shared.attention.backends import int8
from shared.attention.modes import modes
from shared.attention.registry import load_backend
from shared.errors import UserError
from shared.kernels.plain import Kernels
from shared.kernels.target import attention_shapes, matmul_shapes
from shared.measurements import Timing, Verdict, read_measurements
from shared.memory.plan import CUDA_CONTEXT, GIB, Budget
from shared.monitor import Monitor
from shared.trial.judging import checked_error
from shared.trial.verdicts import ATTENTION_SHAPES, LINEAR_SPEED, SIXTEEN_BITS, Trials

ABORT = "import os, sys; print('cannot load', __file__, file=sys.stderr, flush=True); os.abort()"


def card(gib, capability=(8, 6)):
    return Machine("cuda:0", "RTX", Budget(int(gib * GIB), 4 * GIB, CUDA_CONTEXT), capability)


def by_name(rows):
    return {" + ".join(filter(None, (row["attention"], row["precision"]))): row for row in rows}


@pytest.fixture
def answering(monkeypatch, untried):
    """Stands in for a card on which everything takes 500 ms, and lists the requests."""
    requests = []

    def in_a_child(module, device, subjects, done, is_card_free):
        yield from ()
        requests.extend(map(json.loads, subjects))
        return [{"milliseconds": 500, "runs": 4, "error": 0.01, "limit": 0.1, "backend": "any"}] * len(subjects)

    monkeypatch.setattr("shared.trial.run.in_a_child", in_a_child)
    return requests


@pytest.mark.slow
def test_a_child_process_measures_a_block_and_attention_alone(bench, untried, monkeypatch):
    monkeypatch.setattr(speed, "_paths", lambda exact, fast: [("sdpa", "int8")])
    monkeypatch.setattr(speed, "modes", lambda: {"sdpa": modes()["sdpa"]})
    measured = json.loads(bench("--json").stdout)["speed"]
    (path,), (alone,) = measured["paths"], measured["attention"]
    assert path["status"] == alone["status"] == "ok" and path["error"] > 1e-3 and path["runs"] >= 1
    assert (path["choices"]["attention"], path["choices"]["precision"]) == ("sdpa", "int8")


@pytest.mark.slow
def test_packages_that_crash_or_are_wrong_cost_only_their_own_rows(bench, package, untried, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "_paths", lambda exact, fast: [("sdpa", "fp32")])
    package("xformers", ABORT)
    package("flash_attn", "def flash_attn_func(q, k, v, **options): return q * float('nan')")
    result = bench("--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    alone, paths = by_name(report["speed"]["attention"]), by_name(report["speed"]["paths"])
    assert (result.exit_code, report["passed"], report["version"]) == (1, False, 1)
    assert [alone[mode]["status"] for mode in ("sdpa", "int8", "flash", "xformers")] == ["ok", "ok", "wrong", "failed"]
    assert "NaN" in alone["flash"]["reason"] and "cannot load .../xformers.py" in alone["xformers"]["reason"]
    assert str(tmp_path) not in result.stdout and speed.STAGE in result.stderr
    assert paths["sdpa + fp32"]["status"] == "ok"


def test_every_path_is_measured_and_coarser_ones_have_larger_errors(bench, in_this_process):
    paths = by_name(json.loads(bench("--json").stdout)["speed"]["paths"])
    assert {row["status"] for row in paths.values()} == {"ok"} and len(paths) == 6
    errors = [paths[name]["error"] for name in ("sdpa + fp32", "sdpa + int8", "int8 + int8", "int8 + fp8")]
    assert errors == sorted(errors) and errors[0] < 1e-5 and errors[1] > 1e-3


def test_without_a_card_the_report_says_so(bench, in_this_process):
    result = bench()
    assert result.exit_code == 0
    for words in ("No CUDA card is in use", "Result: passed", f"torch {torch.__version__}", "Pass (calculated)"):
        assert words in result.stdout
    assert "Not installed: xformers" in result.stdout


def test_wrong_linears_are_traced_to_the_paths_that_use_them(bench, in_this_process, monkeypatch):
    right = Kernels.scaled_matmul

    def too_large(self, x, weight, bias, out, lora):
        return right(self, x, weight, bias, out, lora).mul_(1.2 if x.data.dtype == torch.int8 else 1)

    monkeypatch.setattr(Kernels, "scaled_matmul", too_large)
    result = bench()
    assert result.exit_code == 1 and "not passed" in result.stdout
    rows = [line.replace("|", " ").split() for line in result.stdout.splitlines() if line.startswith("|")]
    assert [row[:2] for row in rows if row[-1] == "wrong"] == [["sdpa", "int8"], ["int8", "int8"]]


def test_attention_that_only_averages_shows_in_a_block(bench, in_this_process, monkeypatch):
    def averaging(*arguments):
        v = arguments[-2]
        return lambda q, offset: (v.mean(1, keepdim=True).expand_as(q), None)

    monkeypatch.setattr(int8, "prepare", averaging)
    load_backend.cache_clear()
    paths = json.loads(bench("--json").stdout)["speed"]["paths"]
    assert {(row["attention"], row["status"]) for row in paths} == {("sdpa", "ok"), ("int8", "wrong")}


def test_a_failed_trial_is_quoted_and_only_a_wrong_result_fails_the_run(bench, answering):
    trials = Trials("cpu", "CPU", None, read_measurements())
    trials.record("flash", Verdict("ImportError: undefined symbol"))
    result = bench()
    assert result.exit_code == 0 and "`flash` skipped: ImportError: undefined symbol." in result.stdout

    with pytest.raises(UserError) as wrong:
        checked_error(torch.zeros(1), torch.ones(1), 0.1, "zeros")
    trials.record("flash", Verdict(str(wrong.value)))
    result = bench()
    assert result.exit_code == 1 and "`flash` wrong: its result on zeros" in result.stdout
    assert "flash" not in {request["backends"]["attention"] for request in answering}


def test_a_6_gb_card_times_the_real_shapes_in_chunks(answering):
    machine = card(5)
    found = measure_speed(machine, Monitor())
    assert (found.real_shapes, found.size, found.frames, found.tokens) == (True, "832x480", 81, 32_760)
    assert {(request["config"]["dim"], tuple(request["grid"])) for request in answering} == {(5120, (21, 30, 52))}
    assert all(request["chunk"] < 32_760 and request["memory"] < 5 * GIB for request in answering)
    exact, sdpa = found.paths[0], found.attention[0]
    assert (exact.attention, exact.precision, exact.calculated_pass_seconds) == ("sdpa", "bf16", 20)
    # A pass has 879 TFLOP of attention and 783 of linears; cross-attention adds about 1 %.
    assert sdpa.tops == pytest.approx(879 / 20, rel=0.001)
    assert exact.tops == pytest.approx((879 + 783) / 20, rel=0.02)
    text = markdown(report_on(machine, found, model_wanted=False))
    assert "`sdpa + fp8`, `int8 + fp8` skipped: it needs an NVIDIA card from RTX 40 on" in text
    assert "sm86" in text and "No CUDA card" not in text


def test_what_auto_takes_is_timed_too(answering, package):
    package("sageattention", "")
    machine = card(11)
    for mode, milliseconds in {"sdpa": 300, "int8": 200, "sage2": 100}.items():
        read_trials(machine).record(mode, Verdict(milliseconds=milliseconds, bits=16 if mode == "sdpa" else 8))
    found = measure_speed(machine, Monitor())
    assert found.auto_fast.attention == "sage2"
    assert (found.paths[-1].attention, found.paths[-1].precision) == ("sage2", found.auto_fast.precision)


def test_the_launch_shapes_that_won_their_trials_are_timed_and_reported(answering, monkeypatch):
    machine = card(11)
    attention, matmul = attention_shapes((8, 6))[-1], matmul_shapes((8, 6))[-1]
    read_trials(machine).record(ATTENTION_SHAPES, Verdict(timings={"int8": Timing(100, attention)}))
    read_trials(machine).record(LINEAR_SPEED, Verdict(timings={"int8": Timing(1, matmul), SIXTEEN_BITS: Timing(3)}))
    text = markdown(report_on(machine, measure_speed(machine, Monitor()), model_wanted=False))
    assert f"`{attention}`, `{matmul}`" in text

    requests = [TypeAdapter(Request).validate_json(json.dumps(request)) for request in answering]
    (fast,) = (each for each in requests if (each.backends.attention, each.backends.precision) == ("int8", "int8"))
    monkeypatch.setattr(execution, "load_kernels", lambda fused, shape: shape)
    run = execution.execution_of(fast.backends, fast.chunk, pytest.fail)
    assert (run.attention.shape._asdict(), run.kernels._asdict()) == (attention._asdict(), matmul._asdict())


def test_a_fuller_card_gets_fewer_frames_and_then_a_refusal():
    assert workload_for(card(3.6)).job.frames < 81
    with pytest.raises(UserError, match=r"does not fit in the 2.0 GiB.*Close other programs"):
        workload_for(card(2))


def test_a_card_that_runs_out_of_memory_skips_the_row(bench, untried, monkeypatch):
    def in_a_child(*arguments):
        yield from ()
        return [None]

    monkeypatch.setattr("shared.trial.run.in_a_child", in_a_child)
    monkeypatch.setattr(speed, "POLL", 0)
    assert "skipped: the card ran out of memory." in bench().stdout


def test_ctrl_c_ends_the_child(untried):
    before, started = set(psutil.Process().children()), set()

    def interrupt(stage, done, total):
        started.update(set(psutil.Process().children()) - before)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measure_speed(read_machine(Settings(device="cpu")), Monitor(on_progress=interrupt))
    assert started and not any(process.is_running() for process in started)


@pytest.mark.parametrize("flags", [["--help"], ["--model", "wan2.2-i2v-a14b", "--dry-run", "--vram", "64"]])
def test_help_and_a_dry_run_import_no_torch(flags):
    code = "import sys; sys.modules['torch'] = None; from reelwright.cli.main import main; main()"
    root = Path(__file__).parents[2]
    arguments = [sys.executable, "-c", code, "bench", "--device", "cpu", *flags]
    result = subprocess.run(arguments, cwd=root, capture_output=True, text=True, check=True)
    assert ("needs a download of about" if "--dry-run" in flags else "--model") in result.stdout


@pytest.mark.gpu
def test_on_a_card_every_path_is_right(bench):
    result = bench("--device", "cuda", "--model", "demo", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0, result.stdout
    paths, weights = by_name(report["speed"]["paths"]), report["weights"]
    assert report["speed"]["tokens"] == 32_760
    assert not any("out of memory" in str(row["reason"]) for row in paths.values())
    assert any(row["precision"] == "int8" and row["status"] == "ok" for row in paths.values())
    assert weights["psnr"] > 30 and all(path["worst"]["error"] < 0.1 for path in weights["paths"])
