"""The trials that follow a kernel's own: in a CUDA graph, and of precisions and launch shapes. The card is faked."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shared.attention.registry import import_backend
from shared.kernels.plain import Kernels
from shared.kernels.target import AttentionShape, MatmulShape
from shared.measurements import Measurements, read_measurements
from shared.monitor import Monitor
from shared.trial import attention, child, kernels, linear_speed, recording, run, timing
from shared.trial.verdicts import (
    ATTENTION_SHAPES,
    FP8_MATMUL,
    FUSED,
    INT8_MATMUL,
    KERNELS,
    LINEAR_SPEED,
    RECORDED,
    SIXTEEN_BITS,
    Trials,
)

ADA = "cuda:0", "RTX 4070", (8, 9)


@pytest.fixture
def tried(tmp_path):
    def tried(subject, **options):
        child.main(str(tmp_path), "cpu", subject, **options)
        answer = json.loads((tmp_path / "0.json").read_text())
        return answer and run.read_verdict(answer)

    return tried


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a stand-in says so."""
    now = [0.0]
    for module in (timing, attention, linear_speed):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "TIMED_SECONDS", 0)
    return now


@pytest.mark.parametrize("subject", [*KERNELS, "int8", "sol"])
@pytest.mark.parametrize("replays", [True, False])
def test_a_kernel_must_give_its_result_when_replayed(tried, monkeypatch, subject, replays):
    class Graphs:
        """One that does not replay stands for a kernel that escaped the recording, by launching on another stream."""

        recorded = False

        def run(self, block, lane, call):
            if replays or not self.recorded:
                call()
            self.recorded = True

    monkeypatch.setattr(recording, "Graphs", Graphs)
    monkeypatch.setattr(kernels, "load_kernels", lambda fused: Kernels())
    monkeypatch.setattr(attention, "ELSEWHERE", (130, 1))
    fault = tried(subject + RECORDED).fault
    assert fault is None if replays else "in a CUDA graph is wrong" in fault


MATMUL_SHAPES = [MatmulShape(128, 128, 64, 4, stages) for stages in range(1, 5)]


@pytest.fixture
def linears(tried, clock, monkeypatch):
    """Takes each shape's milliseconds in int8, or its fault. Returns the timings and the shapes compiled."""

    def linears(outcomes, capability=(8, 9), compiling=0, check_recorded=lambda work: work()):
        compiled = []

        class Timed(Kernels):
            def __init__(self, fused, shape):
                self.outcome = outcomes[MATMUL_SHAPES.index(shape)]
                compiled.append(shape)
                clock[0] += compiling

            def scaled_matmul(self, x, weight, bias, out, lora):
                if isinstance(self.outcome, Exception):
                    raise self.outcome
                if self.outcome == "writes nothing":
                    return out
                if lora and self.outcome < 5:
                    raise RuntimeError("out of resource: shared memory")
                clock[0] += (self.outcome if x.rotation > 1 else 20) / 1000
                return super().scaled_matmul(x, weight, bias, out, lora)

        def addmm(*arguments, out):
            clock[0] += 40 / 1000
            return original(*arguments, out=out)

        original = torch.addmm
        stand_ins = {"ROWS": 8, "WIDTH": 256, "load_kernels": Timed, "capability_of": lambda device: capability}
        for name, value in (stand_ins | {"matmul_shapes": lambda capability: MATMUL_SHAPES}).items():
            monkeypatch.setattr(linear_speed, name, value)
        monkeypatch.setattr(linear_speed, "check_recorded", check_recorded)
        monkeypatch.setattr(torch, "addmm", addmm)
        verdict = tried(LINEAR_SPEED)
        return verdict and verdict.timings, compiled

    return linears


@pytest.mark.parametrize(
    ("outcomes", "best"),
    [
        ([10, 9.7, 11, 12], 0),
        ([10, 9.4, 9, 12], 2),
        ([10, RuntimeError("out of resource: shared memory"), "writes nothing", 9], 3),
        ([10, 4, 11, 12], 0),  # the stand-in cannot add a LoRA in so fast a shape
    ],
)
def test_a_matmul_shape_wins_only_if_it_is_right_and_clearly_faster(linears, outcomes, best):
    timings, compiled = linears(outcomes)
    assert {name: timing.milliseconds for name, timing in timings.items()} == pytest.approx(
        {SIXTEEN_BITS: 40, "int8": outcomes[best], "fp8": 20}
    )
    assert timings["int8"].shape == MATMUL_SHAPES[best]
    assert compiled[:5] == [MATMUL_SHAPES[0], *MATMUL_SHAPES]  # fp8 is too slow to deserve more than its default
    assert len(compiled) <= 6  # and a winner's build with a LoRA


def test_a_matmul_shape_that_fails_in_a_graph_does_not_win(linears):
    def check_recorded(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    timings, _ = linears([10, 9, 11, 12], check_recorded=check_recorded)
    assert timings["int8"].shape == MATMUL_SHAPES[0]


def test_a_precision_that_fails_at_full_size_is_named(linears, tried):
    timings, _ = linears(["writes nothing"] * 4)
    assert list(timings) == [SIXTEEN_BITS]
    fault = tried(LINEAR_SPEED).fault
    assert "int8 failed" in fault and "fp8 failed" in fault and "a large linear is wrong" in fault


def test_no_shape_is_compiled_once_the_time_is_up_and_no_fp8_on_an_rtx_30(linears):
    timings, compiled = linears([10] * 4, (8, 6), compiling=4)
    assert (list(timings), compiled) == ([SIXTEEN_BITS, "int8"], MATMUL_SHAPES[:3])


def test_a_full_card_is_not_held_against_a_shape(linears):
    assert linears([10, torch.OutOfMemoryError("CUDA out of memory"), 9, 9])[0] is None


@pytest.mark.parametrize(("sound_when_short", "best"), [(True, 1), (False, 0)])
def test_an_attention_shape_must_pass_every_check_to_win(tried, clock, monkeypatch, sound_when_short, best):
    shapes, events = [AttentionShape(128, 64, 8, stages) for stages in (1, 2, 3)], []

    def backend_with(mode, device, shape):
        exact = import_backend("sdpa", device)

        def prepare(k, v, options):
            if shape == shapes[2]:
                raise RuntimeError("out of resource: shared memory")
            clock[0] += 1 / shape.stages
            broken = shape == shapes[1] and k.shape[1] == 384 and not sound_when_short
            return exact.prepare(k, -v if broken else v, options)

        return replace(exact, prepare=prepare)

    monkeypatch.setattr(attention, "ELSEWHERE", (130, 1))
    monkeypatch.setattr(attention, "import_backend", backend_with)
    monkeypatch.setattr(attention, "capability_of", lambda device: (8, 9))
    monkeypatch.setattr(attention, "attention_shapes", lambda capability: shapes)
    monkeypatch.setattr(attention, "check_recorded", lambda work: events.append("recorded"))
    found = tried(ATTENTION_SHAPES, wait=lambda: events.append("waited")).timings["int8"]
    assert (found.shape, found.milliseconds) == (shapes[best], 1000 / shapes[best].stages)
    assert events == ["waited", *["recorded"] * sound_when_short]


# Stands in for the child: it logs what it tries, and ends at the first subject that is to fail.
CHILD = """
import json, pathlib, sys, time
log, failing, folder, _, *subjects = sys.argv[1:]
for number, subject in enumerate(subjects):
    time.sleep(0.1) if "matmul" in subject or "fused" in subject else sys.stdin.read()
    with open(log, "a") as file:
        print(subject, file=file)
    pathlib.Path(folder, f"{number}.json").write_text(json.dumps({"fault": "no" if subject == failing else None}))
    if subject == failing:
        break
"""


@pytest.fixture
def order_of_trials(tmp_path, monkeypatch):
    def order_of_trials(subjects, failing=""):
        log = tmp_path / "log"
        log.write_text("")

        def start(command, **options):
            return popen([sys.executable, "-c", CHILD, log, failing, *command[4:]], **options)

        monkeypatch.setattr(subprocess, "Popen", start)
        run.measure_missing(Trials(*ADA, read_measurements()), subjects, Monitor())
        return log.read_text().splitlines()

    popen = subprocess.Popen
    monkeypatch.setattr("shared.measurements.is_importable", lambda name: True)
    return order_of_trials


def test_all_that_a_job_records_is_tried_recorded_and_nothing_is_timed_beside_other_work(order_of_trials):
    subjects = ["sdpa", "int8", FUSED, INT8_MATMUL, FP8_MATMUL]
    order = order_of_trials(subjects)
    assert order[:6] == [name for subject in subjects[2:] for name in (subject, subject + RECORDED)]
    assert order[6:] == ["int8", "sdpa", "sdpa" + RECORDED, "int8" + RECORDED, ATTENTION_SHAPES, LINEAR_SPEED]
    assert order_of_trials(subjects) == []


def test_a_failed_kernel_gets_no_follow_up(order_of_trials):
    assert order_of_trials(["int8", "sdpa"], failing="int8") == ["int8", "sdpa", "sdpa" + RECORDED]
    assert order_of_trials(["int8", "sdpa"]) == []


def test_hopper_has_no_attention_shapes_to_try_and_a_cpu_no_follow_ups():
    assert Trials("cuda:0", "H100", (9, 0), Measurements()).follow_ups("int8") == ["int8" + RECORDED]
    assert Trials("cpu", "CPU", None, Measurements()).follow_ups("int8") == []
