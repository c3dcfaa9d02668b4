"""What the saved trials make of `auto`, on cards that need not be here."""

import json
import sys
from types import ModuleType, SimpleNamespace

import pytest

from reelwright.choices import choose, subjects_for, trials_of
from reelwright.machine import Machine
from shared.errors import UserError
from shared.memory.plan import GIB, Budget
from shared.trial import verdicts
from shared.trial.verdicts import FP8_MATMUL, FUSED, INT8_MATMUL, KERNELS, Verdict, trials_file


def card(name, capability, device="cuda:0"):
    return Machine(device, name, Budget(24 * GIB, 64 * GIB), capability)


H100, AMPERE, TURING = card("H100", (9, 0)), card("RTX 3090", (8, 6)), card("RTX 2080", (7, 5))
CPU = card("CPU", None, "cpu")


@pytest.fixture(autouse=True)
def only_triton(fake, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", sys.modules.get("triton") or ModuleType("triton"))


def job(**changes):
    return SimpleNamespace(**{"attention": "auto", "precision": "auto", "quality": "fast"} | changes)


def measured(machine, **outcomes):
    """An outcome is a time or a fault."""
    for subject, outcome in (dict.fromkeys(KERNELS, 1) | {"sdpa": 11, "flash": 18, "int8": 8} | outcomes).items():
        bits = {"int8": 8, "sage": 8, "sage2": 8, "sage3": 4, "textbook": 8}.get(subject, 16)
        verdict = Verdict(outcome) if isinstance(outcome, str) else Verdict(milliseconds=outcome, bits=bits)
        trials_of(machine).record(subject, verdict)
    return machine


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (H100, ("int8", "fp8", "bf16", True)),
        (AMPERE, ("int8", "int8", "bf16", True)),
        (TURING, ("sdpa", "fp16", "fp16", False)),
        (card("AMD GPU", None), ("sdpa", "bf16", "bf16", False)),
        (card("Apple GPU", None, "mps"), ("sdpa", "bf16", "bf16", False)),
        (CPU, ("sdpa", "fp32", "fp32", False)),
    ],
)
def test_before_any_trial_the_card_decides(machine, expected):
    choices = choose(job(), machine)
    assert (choices.attention, choices.precision, choices.compute, choices.fused) == expected
    assert ["not measured" in notice for notice in choices.notices] == [True] * machine.device.startswith("cuda")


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
    assert subjects_for(exact, H100) == ["sdpa", "flash", example_plugin, FUSED]
    choices = choose(exact, measured(H100, sage2=1, flash=10.8, textbook=1))
    assert (choices.attention, choices.precision, choices.notices) == ("sdpa", "bf16", ())
    assert choose(exact, measured(H100, flash=9, textbook=1)).attention == "flash"


def test_an_explicit_mode_tries_only_itself(fake):
    fake("kitchen")
    assert subjects_for(job(attention="kitchen", precision="bf16"), H100) == ["kitchen", FUSED]


def test_without_a_compiler_everything_gives_way_with_a_notice():
    fault = "RuntimeError: Failed to find C compiler"
    choices = choose(job(), measured(H100, **dict.fromkeys(["int8", *KERNELS], fault)))
    assert (choices.attention, choices.precision, choices.fused) == ("sdpa", "bf16", False)
    assert [fault in notice for notice in choices.notices] == [True, True]
    for explicit in ({"attention": "int8"}, {"precision": "fp8"}):
        with pytest.raises(UserError, match=fault):
            choose(job(**explicit), H100)


@pytest.mark.parametrize(("broken", "precision"), [([FP8_MATMUL], "int8"), ([FP8_MATMUL, INT8_MATMUL], "bf16")])
def test_a_missing_matmul_gives_way_to_the_next(broken, precision):
    choices = choose(job(), measured(H100, **dict.fromkeys(broken, "not supported")))
    assert (choices.precision, choices.fused, len(choices.notices)) == (precision, True, len(broken))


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


def test_a_verdict_holds_for_one_card_one_set_of_packages_and_one_file_version(monkeypatch):
    trials = trials_of(measured(H100))
    assert trials.verdict("sdpa").milliseconds == 11 and trials_of(AMPERE).verdict("sdpa") is None
    saved = trials_file().read_text()
    for damaged in (saved[:50], "[]", json.dumps(json.loads(saved) | {"version": 2}), saved.replace(": 11,", ": [],")):
        trials_file().write_text(damaged)
        assert trials.verdict("sdpa") is None
    trials_file().write_text(saved)
    monkeypatch.setattr(verdicts, "_common_software", lambda: "a newer torch")
    assert trials.verdict("sdpa") is None
