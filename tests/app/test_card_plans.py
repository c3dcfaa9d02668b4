"""Planning for a card that is not here."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from reelwright import Job
from reelwright.cards import find_card, known_cards
from reelwright.cli.main import commands
from reelwright.machine import read_machine
from reelwright.runner import Runner
from reelwright.settings import CardSettings, Settings, save_settings, settings_file
from shared.errors import UserError
from shared.memory import system
from shared.memory.plan import GIB
from shared.trial.verdicts import FUSED, Trials, Verdict

LIGHTNING = "--model", "wan2.2-i2v-a14b", "--preset", "lightning-i2v", "--image", "boat.png", "--size", "832x480"


@pytest.fixture(autouse=True)
def photo(isolated):
    Image.new("RGB", (832, 480)).save("boat.png")


def invoke(*arguments):
    return CliRunner().invoke(commands, arguments, catch_exceptions=False)


def planned(*flags):
    return json.loads(invoke("generate", "a boat", "--seed", "1", *LIGHTNING, "--dry-run", "--json", *flags).stdout)


def plan_for(card, settings=None, **job):
    runner = Runner(CardSettings(card=card, system="windows", **settings or {}))
    return runner.prepare(Job(**{"prompt": "a boat", "model": "wan2.1-t2v-14b", "size": "832x480"} | job)).plan


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rtx4070", "RTX 4070 12 GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super 16 GB"),
        ("4090", "RTX 4090 24 GB"),
        ("rtx-4060-ti", "RTX 4060 Ti 8 GB"),
        ("4060Ti 16GB", "RTX 4060 Ti 16 GB"),
        ("RTX 3060", "RTX 3060 12 GB"),
        ("rtx_3060_8g", "RTX 3060 8 GB"),
        ("h100", "H100 80 GB"),
    ],
)
def test_a_card_is_found_as_people_type_it(typed, name):
    assert find_card(typed).full_name == name


@pytest.mark.parametrize(
    ("typed", "near"),
    [("RTX 4070 Laptop", "RTX 4070 12 GB"), ("rtx409", "RTX 4090"), ("Radeon", "RTX 5090"), ("", "H100")],
)
def test_an_unknown_card_gets_the_near_ones(typed, near):
    with pytest.raises(UserError, match=f"is unknown.*{near}"):
        find_card(typed)


@pytest.mark.parametrize(
    ("name", "tops"), [("2080 Ti", 215), ("3060", 102), ("3090", 285), ("4070", 233), ("4090", 661), ("5090", 838)]
)
def test_the_figures_give_the_published_int8_peaks(name, tops):
    assert find_card(name).rates["int8"] / 0.75 == pytest.approx(tops * 1e12, rel=0.005)


def test_every_card_can_be_planned_for():
    for card in known_cards():
        assert find_card(card.full_name) is card
        assert plan_for(card.full_name).seconds() > 60


def test_a_dry_run_gives_memory_download_and_a_calculated_time():
    result = planned("--card", "rtx4070", "--system", "Windows")
    assert result["plan"].startswith("RTX 4070 12 GB under Windows: attention int8")
    assert "of 11.0 GiB VRAM" in result["plan"] and "of 26.0 GiB RAM" in result["plan"]
    assert "calculated from the card's rates" in result["plan"]
    assert any("needs a download" in notice for notice in result["notices"])
    assert not settings_file().exists()


@pytest.mark.parametrize(
    ("card", "choices"),
    [
        ("2060", "attention sdpa, precision int8"),
        ("3060", "attention int8, precision int8"),
        ("5090", "attention int8, precision int8"),
        ("h100", "attention int8, precision fp8"),
    ],
)
def test_the_choices_are_the_cards_own_whatever_is_installed_or_measured_here(monkeypatch, card, choices):
    expected, spec = planned("--card", card), find_card(card)
    assert choices in expected["plan"]
    Trials("cuda:0", spec.full_name, spec.capability).record(FUSED, Verdict("it crashed"))
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "xformers", sys)
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    assert planned("--card", card) == expected


def test_a_batch_is_planned_for_the_card_too():
    Path("prompts.txt").write_text("a boat\na cat\n")
    result = invoke("batch", "prompts.txt", "--dry-run", "--card", "3060")
    assert result.stdout.count("wan2.1-t2v-1.3b, ") == result.stdout.count("RTX 3060 12 GB") == 2


def test_limits_given_as_flags_apply_and_those_saved_for_this_machine_do_not():
    before = planned("--card", "4070")
    save_settings(device="cpu", vram=3, ram=5)
    assert planned("--card", "4070") == before
    limited = planned("--card", "4070", "--vram", "8", "--ram", "64")["plan"]
    assert "of 8.0 GiB VRAM" in limited and "of 64.0 GiB RAM" in limited
    with pytest.raises(UserError, match="Unknown key 'card'"):
        Settings().changed(card="4070")


@pytest.mark.parametrize(("here", "taken"), [("linux", "linux"), ("wsl", "wsl"), ("macos", "windows")])
def test_of_this_computer_only_the_system_counts(monkeypatch, here, taken):
    monkeypatch.setattr(system, "read_host", lambda: system.Host(here, 8 * GIB, 2 * GIB))
    machine = read_machine(CardSettings(card="4070"))
    assert (machine.system, machine.budget.ram) == (taken, 26 * GIB)
    assert machine.budget.pinnable == (None if taken == "linux" else int(12.8 * GIB))


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--card", "4070"], 2, "Add --dry-run"),
        (["--dry-run", "--system", "windows"], 2, "--card rtx4070"),
        (["--dry-run", "--card", "4070", "--device", "cpu"], 2, "Leave out --device"),
        (["--dry-run", "--card", "4070", "--system", "windos"], 1, 'Did you mean "windows"'),
        (["--dry-run", "--card", "4075"], 1, "RTX 4070 12 GB"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, status, words):
    result = invoke("generate", "a boat", *flags)
    assert result.exit_code == status
    assert words in result.stderr


def test_a_plan_or_refusal_for_a_cpu_says_so():
    assert (
        "planned for a CPU. To plan for a card, use --dry-run --card"
        in planned("--device", "cpu", "--vram", "64")["plan"]
    )
    assert "planned for a CPU" in planned("--device", "cpu", "--vram", "4")["error"]
    assert "CPU" not in planned("--card", "4070", "--vram", "1")["error"]


@pytest.mark.parametrize(("quality", "measured"), [("fast", 30.2 + 0.7), ("exact", 50.4)])
def test_the_calculation_meets_what_an_h100_took_for_a_model_that_it_was_not_fitted_to(quality, measured):
    plan = plan_for("h100", model="wan2.1-t2v-1.3b", steps=50, quality=quality)
    assert plan.seconds() == pytest.approx(measured, rel=0.2)


def test_a_calculated_pass_is_slower_than_the_cards_peak_allows():
    def one_pass(card):
        one, two = (plan_for(card, steps=steps, guidance=1, precision="int8").seconds() for steps in (1, 2))
        return two - one

    assert 5.8 < one_pass("3090") < 2 * 5.8
    assert 2.5 < one_pass("4090") < 2 * 2.5


def test_streaming_costs_time_only_where_a_block_computes_faster_than_it_arrives():
    def slowdown(**job):
        resident, streamed = (plan_for("4060 Ti", {"vram": vram}, precision="int8", **job) for vram in (24, 6))
        return streamed.seconds() / resident.seconds()

    assert slowdown() == pytest.approx(1, rel=0.01)
    assert slowdown(frames=1, guidance=1) > 1.5
