"""What the saved trials make of `auto`, on cards that need not be here."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest

from reelwright import Job
from reelwright.doctor import read_report, run_trials
from reelwright.job.settings import Settings
from reelwright.plan import backends
from reelwright.plan.machine import Machine, in_common
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from shared.attention.modes import SPARSE
from shared.errors import UserError
from shared.kernels.target import AttentionShape, MatmulShape
from shared.measurements import Timing, Verdict, read_measurements
from shared.memory.plan import GIB, Budget
from shared.monitor import Monitor
from shared.trial.verdicts import (
    ATTENTION_SHAPES,
    FP8_MATMUL,
    FUSED,
    INT8_MATMUL,
    KERNELS,
    LINEAR_SPEED,
    RECORDED,
    SIXTEEN_BITS,
)


def card(name, capability, device="cuda:0"):
    return Machine(device, name, Budget(24 * GIB, 64 * GIB), capability)


H100, AMPERE, TURING = card("H100", (9, 0)), card("RTX 3090", (8, 6)), card("RTX 2080", (7, 5))
ADA = card("RTX 4070", (8, 9))
CPU = card("CPU", None, "cpu")


@pytest.fixture(autouse=True)
def only_triton(fake, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", sys.modules.get("triton") or ModuleType("triton"))


def job(**changes):
    defaults = {"attention": "auto", "precision": "auto", "quality": "fast", "driving_video": None}
    return SimpleNamespace(**defaults | changes)


def choose(job, machine):
    return backends.choose(job, machine, read_measurements())


def subjects_for(job, machine):
    return backends.subjects_for(job, machine, read_measurements())


def measured(machine, **outcomes):
    """An outcome is a time or a fault."""
    for subject, outcome in (
        dict.fromkeys(KERNELS, 1) | {"sdpa": 11, "cudnn": 12, "flash": 18, "int8": 8} | outcomes
    ).items():
        bits = {"int8": 8, "sage": 8, "sage2": 8, "sage3": 4, "textbook": 8}.get(subject, 16)
        verdict = Verdict(outcome) if isinstance(outcome, str) else Verdict(milliseconds=outcome, bits=bits)
        read_trials(machine).record(subject, verdict)
    return machine


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (H100, ("int8", "fp8", "bf16", True)),
        (AMPERE, ("int8", "int8", "bf16", True)),
        (TURING, ("sdpa", "int8", "fp16", True)),
        (ADA, ("int8", "int8", "bf16", True)),
        (replace(ADA, system="windows"), ("int8", "int8", "bf16", True)),
        (card("RTX 5090", (12, 0)), ("int8", "int8", "bf16", True)),
        (card("B200", (10, 0)), ("int8", "fp8", "bf16", True)),
        (card("GTX 1080", (6, 1)), ("sdpa", "fp16", "fp16", False)),
        (card("AMD GPU", None), ("sdpa", "bf16", "bf16", False)),
        (card("Apple GPU", None, "mps"), ("sdpa", "bf16", "bf16", False)),
        (CPU, ("sdpa", "fp32", "fp32", False)),
    ],
)
def test_before_any_trial_the_card_decides(machine, expected):
    backends = choose(job(), machine)
    assert (backends.attention, backends.precision, backends.compute, backends.fused) == expected
    assert ["not measured" in notice for notice in backends.notices] == [True] * machine.device.startswith("cuda")


@pytest.mark.parametrize(
    ("rival", "time", "winner"),
    [
        ("sage", 14, "int8"),
        ("sage2", 7.7, "int8"),
        ("sage2", 7.5, "sage2"),
        ("sage3", 2, "int8"),
        ("sage", "no", "int8"),
    ],
)
def test_auto_is_int8_unless_a_sound_rival_is_clearly_faster(fake, rival, time, winner):
    fake(rival)
    assert choose(job(), measured(H100, **{rival: time})).attention == winner


def test_exact_quality_tries_and_picks_exact_backends_only(fake, example_plugin):
    fake("sage2")
    exact = job(quality="exact")
    assert subjects_for(exact, H100) == ["sdpa", "cudnn", "flash", example_plugin, FUSED]
    backends = choose(exact, measured(H100, sage2=1, flash=10.8, textbook=1))
    assert (backends.attention, backends.precision, backends.notices) == ("sdpa", "bf16", ())
    assert choose(exact, measured(H100, flash=9, textbook=1)).attention == "flash"


def test_an_explicit_mode_tries_only_itself(fake):
    fake("kitchen")
    assert subjects_for(job(attention="kitchen", precision="bf16"), H100) == ["kitchen", FUSED]


def test_without_a_compiler_everything_gives_way_with_a_notice():
    fault = "RuntimeError: Failed to find C compiler"
    backends = choose(job(), measured(H100, **dict.fromkeys(["int8", *KERNELS], fault)))
    assert (backends.attention, backends.precision, backends.fused) == ("sdpa", "bf16", False)
    assert [fault in notice for notice in backends.notices] == [True, True]
    for explicit in ({"attention": "int8"}, {"precision": "fp8"}):
        with pytest.raises(UserError, match=fault):
            choose(job(**explicit), H100)


@pytest.mark.parametrize(("broken", "precision"), [([FP8_MATMUL], "int8"), ([FP8_MATMUL, INT8_MATMUL], "bf16")])
def test_a_missing_matmul_gives_way_to_the_next(broken, precision):
    backends = choose(job(), measured(H100, **dict.fromkeys(broken, "not supported")))
    assert (backends.precision, backends.fused, len(backends.notices)) == (precision, True, len(broken))


@pytest.mark.parametrize(
    ("asked", "machine", "message"),
    [
        ({"attention": "kitchen"}, CPU, 'not installed. Run ".* -m pip install comfy-kitchen"'),
        ({"attention": "int8"}, TURING, "from RTX 30 on, not RTX 2080"),
        ({"precision": "fp8"}, AMPERE, "from RTX 40 on, not RTX 3090"),
    ],
)
def test_what_cannot_run_is_refused_without_a_trial(asked, machine, message):
    with pytest.raises(UserError, match=message):
        choose(job(**asked), machine)


def test_a_verdict_holds_for_one_card():
    assert read_trials(measured(H100)).verdict("sdpa").milliseconds == 11
    assert read_trials(AMPERE).verdict("sdpa") is None
    assert read_trials(replace(H100, capability=(8, 6))).verdict("sdpa") is None


def timed(machine, shape=None, bf16=30, **times):
    timings = {SIXTEEN_BITS: Timing(bf16)} | {name: Timing(time, shape) for name, time in times.items()}
    read_trials(machine).record(LINEAR_SPEED, Verdict(timings=timings))
    return measured(machine)


@pytest.mark.parametrize(
    ("machine", "times", "precision", "rival"),
    [
        (ADA, {"int8": 10, "fp8": 18}, "int8", None),
        (ADA, {"int8": 10, "fp8": 9.7}, "int8", "fp8"),
        (ADA, {"int8": 10, "fp8": 9.4}, "fp8", None),
        (ADA, {"fp8": 18}, "fp8", None),
        (H100, {"int8": 9.7, "fp8": 10}, "fp8", "int8"),
        (H100, {"int8": 9.4, "fp8": 10}, "int8", None),
        (TURING, {"int8": 31}, "int8", None),
        (TURING, {"int8": 40}, "fp16", None),
    ],
)
def test_auto_precision_is_the_favourite_unless_another_is_clearly_faster(machine, times, precision, rival):
    backends = choose(job(), timed(machine, **times))
    assert (backends.precision, backends.rival) == (precision, rival)
    assert ["faster than 8 bits" in notice for notice in backends.notices] == [True] * (precision == "fp16")
    named = choose(job(precision="int8"), machine)
    assert (named.precision, named.rival) == ("int8", None)


def test_a_failed_timing_or_a_broken_second_choice_changes_nothing():
    read_trials(ADA).record(LINEAR_SPEED, Verdict("it crashed"))
    backends = choose(job(), measured(ADA, **{FP8_MATMUL: "not supported"}))
    assert (backends.precision, backends.matmul_shape, backends.notices) == ("int8", None, ())
    read_trials(ADA).record(LINEAR_SPEED, Verdict(timings={"fp8": Timing(1), "int8": Timing(2)}))
    assert choose(job(), ADA).precision == "int8"


def test_the_winning_shapes_reach_the_choices_and_count_against_a_package(fake):
    fake("sage2")
    attention, matmul = AttentionShape(64, 64, 4, 2), MatmulShape(128, 256, 64, 8, 3)
    measured(timed(ADA, matmul, int8=10), sage2=7)
    assert choose(job(), ADA).attention == "sage2"
    read_trials(ADA).record(ATTENTION_SHAPES, Verdict(timings={"int8": Timing(6.5, attention)}))
    backends = choose(job(), ADA)
    assert (backends.attention, backends.attention_shape.keys, backends.matmul_shape.columns) == ("int8", 64, 256)
    exact = choose(job(quality="exact"), ADA)
    assert (exact.attention_shape, exact.matmul_shape) == (None, None)


def test_a_shape_serves_several_ranks_only_if_it_won_on_every_card():
    shape, other = MatmulShape(128, 256, 64, 8, 3), MatmulShape(128, 128, 64, 4, 4)
    ranks = in_common([ADA, AMPERE], "auto")
    timed(ADA, shape, int8=10, fp8=1)
    for theirs, common in ((shape, shape), (other, None)):
        timed(AMPERE, theirs, int8=20)
        assert read_trials(ranks).timings(LINEAR_SPEED) == {SIXTEEN_BITS: Timing(30), "int8": Timing(20, common)}


def test_exact_attention_is_cudnn_where_the_default_kernel_is_slow():
    windows = measured(replace(ADA, system="windows"), sdpa=90, cudnn=30, flash="this torch has no flash kernel")
    backends = choose(job(quality="exact"), windows)
    assert (backends.attention, backends.notices) == ("cudnn", ())
    assert choose(job(quality="exact"), measured(windows, sdpa=90, cudnn="wrong", flash="none")).attention == "sdpa"


def planned(machine, **options):
    runner = Runner(Settings(device="cpu"))
    runner.machine = machine
    return runner.prepare(Job(prompt="a red circle", **options))


def test_only_a_kernel_in_use_that_fails_in_a_graph_turns_graphs_off():
    read_trials(measured(ADA)).record(FP8_MATMUL + RECORDED, Verdict("its trial did not end"))
    assert planned(ADA, model="demo").plan.needs.graphs
    plan = planned(ADA, model="demo", precision="fp8").plan
    assert (plan.backends.precision, plan.needs.graphs) == ("fp8", False)
    assert plan.notices == (
        'Graphs are off, because the trial of "fp8 matmul in a graph" failed: its trial did not end.',
    )


@pytest.mark.parametrize("machine", [AMPERE, replace(ADA, system="windows")])
@pytest.mark.parametrize("fp8", [18, 5, None])
def test_the_trial_does_not_change_what_the_first_plan_downloads(machine, fp8):
    before = planned(machine, model="wan2.2-t2v-a14b")
    timed(machine, int8=10, **{"fp8": fp8} if fp8 else {})
    measured(machine, **{} if fp8 else {FP8_MATMUL: "not supported"})
    after = planned(machine, model="wan2.2-t2v-a14b")
    assert after.model.missing_sources() == before.model.missing_sources()
    assert (
        before.model.download_bytes()
        < planned(machine, model="wan2.2-t2v-a14b", quality="exact").model.download_bytes()
    )


def test_doctor_shows_times_and_shapes_and_tries_a_failed_follow_up_again(monkeypatch):
    trials = read_trials(timed(ADA, MatmulShape(128, 256, 64, 8, 3), int8=10))
    trials.record(ATTENTION_SHAPES, Verdict(timings={"int8": Timing(6.5, AttentionShape(64, 128, 4, 2))}))
    for subject in ("sdpa", "cudnn", "flash", "int8", *KERNELS):
        trials.record(subject + RECORDED, Verdict("it hung" if subject == FUSED else None))
    assert [(row[0], row[1], row[3], row[4]) for row in read_report(ADA).table()[-4:]] == [
        ("fused kernels in a graph", "broken", "", ""),
        ("a linear in 16 bits", "usable", "30.0 ms", ""),
        ("a linear in int8", "usable", "10.0 ms", "128 rows, 256 columns, 64 depth, 8 warps, 3 stages"),
        ("int8 attention, tuned", "usable", "6.5 ms", "64 queries, 128 keys, 4 warps, 2 stages"),
    ]
    asked = []
    monkeypatch.setattr("reelwright.doctor.measure", lambda trials, subjects, monitor: asked.extend(subjects))
    run_trials(ADA, Monitor())
    assert asked == [*SPARSE, FUSED + RECORDED]


def test_a_described_card_is_unmeasured_and_has_our_kernels_only(fake, monkeypatch):
    fake("sage2")
    measured(timed(ADA, int8=10, fp8=1), sage2=1, **{FUSED: "no compiler"})
    monkeypatch.setitem(sys.modules, "triton", None)
    described = replace(ADA, described=True)
    backends = choose(job(), described)
    assert (backends.attention, backends.precision, backends.fused) == ("int8", "int8", True)
    assert "sage2" not in subjects_for(job(), described)


def test_a_precision_that_fails_only_at_full_size_does_not_run():
    trials = read_trials(measured(ADA))
    trials.record(LINEAR_SPEED, Verdict("int8 failed", timings={SIXTEEN_BITS: Timing(40), "fp8": Timing(20)}))
    backends = choose(job(), ADA)
    assert backends.precision == "fp8" and 'Precision "int8" is left out: int8 failed.' in backends.notices[0]
    with pytest.raises(UserError, match="int8 failed"):
        choose(job(precision="int8"), ADA)
    trials.record(LINEAR_SPEED, Verdict("int8 and fp8 failed", timings={SIXTEEN_BITS: Timing(40)}))
    assert choose(job(), ADA).precision == "bf16"
    trials.record(LINEAR_SPEED, Verdict("it crashed"))
    assert choose(job(), ADA).precision == "int8"


def test_verdicts_that_are_recorded_at_once_are_all_kept():
    cards = [card(f"card {number}", (8, 6)) for number in range(16)]
    with ThreadPoolExecutor(len(cards)) as pool:
        list(pool.map(lambda machine: read_trials(machine).record("sdpa", Verdict(milliseconds=1.0)), cards))
    assert all(read_trials(machine).verdict("sdpa") for machine in cards)
