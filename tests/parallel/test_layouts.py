"""What is planned, left out and refused for several ranks, on cards that are only described."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from reelwright import Job
from reelwright.cli.flags import machine_settings
from reelwright.cli.main import commands
from reelwright.cli.torchrun import run_as_a_rank
from reelwright.job.settings import RankSettings, Settings
from reelwright.plan import backends, machine
from reelwright.plan.describe import describe
from reelwright.plan.machine import Card, read_machine
from reelwright.plan.time_estimate import estimate_seconds, record_times
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from shared.errors import UserError
from shared.measurements import Verdict, read_measurements
from shared.memory.plan import GIB
from shared.parallel.layout import Layout, spans

H100, ADA, AMPERE = Card("H100", 80 * GIB, (9, 0)), Card("4090", 24 * GIB, (8, 9)), Card("3060", 12 * GIB, (8, 6))
SMALL = ["a red circle", "--model", "demo", "--device", "cpu", "--dry-run", "--json"]


@pytest.fixture
def runner_on(monkeypatch):
    def runner_on(cards, ranks=None, **settings):
        monkeypatch.setattr(machine, "_cards", lambda: cards)
        monkeypatch.setattr(machine, "configure_cuda", lambda: None)
        ranks = ranks or len(cards)
        return Runner(RankSettings(ranks=ranks, ram=256, **settings) if ranks > 1 else Settings(ram=256, **settings))

    return runner_on


def plan_of(runner, **job):
    return runner.prepare(Job(**{"model": "wan2.1-t2v-14b", "prompt": "a boat", "size": "832x480"} | job)).plan


@pytest.fixture
def under_torchrun(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)


@given(st.integers(0, 10**5), st.integers(1, 16))
def test_spans_cover_everything_once_and_evenly(count, parts):
    runs = spans(count, parts)
    assert [run.start for run in runs] + [count] == [0] + [run.stop for run in runs]
    assert len(runs) == parts
    assert max(map(len, runs)) - min(map(len, runs)) <= 1


@pytest.mark.parametrize(
    ("ranks", "guidance", "layout", "tokens"),
    [(2, 5, Layout(2, 2), 32760), (3, 5, Layout(3), 10920), (8, 5, Layout(8, 2), 8190), (2, 1, Layout(2), 16380)],
)
def test_auto_divides_the_passes_where_it_can(runner_on, ranks, guidance, layout, tokens):
    plan = plan_of(runner_on([H100] * ranks), guidance=guidance)
    assert (plan.workload.layout, plan.needs.tokens) == (layout, tokens)
    assert f"Ranks: {ranks} (cuda:0, cuda:1" in describe(plan).text()
    assert layout.describe() in describe(plan).text()


def test_auto_splits_the_tokens_of_a_clip_that_is_too_large_for_one_card(runner_on):
    large = {"size": "1280x720", "frames": 241}
    with pytest.raises(UserError, match="does not fit"):
        plan_of(runner_on([AMPERE] * 4, vram=9, parallel="guidance"), **large, attention="sdpa")
    assert plan_of(runner_on([AMPERE] * 4, vram=9), **large, attention="sdpa").workload.layout == Layout(4)


def test_unlike_cards_get_one_plan_that_suits_the_weakest(runner_on):
    plan = plan_of(runner_on([H100, AMPERE]))
    assert (plan.backends.precision, plan_of(runner_on([H100, H100])).backends.precision) == ("int8", "fp8")
    assert plan.memory.vram < AMPERE.free
    assert plan.machine.budget.ram == 128 * GIB


def test_a_mode_that_fails_on_one_card_runs_on_none(runner_on):
    runner = runner_on([H100, ADA])
    read_trials(runner.machine.ranks[0]).record("int8", Verdict(milliseconds=1, bits=8))
    assert any("not measured yet" in notice and "int8" in notice for notice in plan_of(runner).notices)
    read_trials(runner.machine.ranks[1]).record("int8", Verdict("it gave noise"))
    assert plan_of(runner).attention == "sdpa"
    with pytest.raises(UserError, match="it gave noise"):
        plan_of(runner, attention="int8")


def test_ranks_that_share_a_card_share_its_memory(runner_on):
    runner = runner_on([H100, ADA], ranks=4, vram=20)
    assert [rank.device for rank in runner.machine.ranks] == ["cuda:0", "cuda:1"] * 2
    assert runner.machine.budget.vram == 10 * GIB
    assert any("4 ranks share cuda:0, cuda:1" in notice for notice in plan_of(runner).notices)


@pytest.mark.parametrize(
    ("settings", "job", "message"),
    [
        ({"parallel": "ulysses"}, {"attention": "sol"}, "all tokens on one rank.*--parallel guidance"),
        ({}, {"attention": "sol", "guidance": 1}, r"Run without torchrun\.$"),
        ({"parallel": "ring", "graphs": "on"}, {}, "graph cannot record"),
        ({"parallel": "ring"}, {"attention": "xformers"}, "log-sum-exp"),
        ({"parallel": "guidance"}, {"guidance": 1}, "needs two passes"),
        ({"offload": "mmgp"}, {}, "mmgp"),
        ({"parallel": "ring"}, {"size": "16x16", "frames": 1}, "too small for 2 ranks"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(runner_on, settings, job, message):
    with pytest.raises(UserError, match=message):
        plan_of(runner_on([H100] * 2, **settings), **job)


def test_what_auto_would_have_picked_is_left_out_with_a_notice(runner_on, monkeypatch):
    passes, ring = runner_on([H100] * 2), runner_on([H100] * 2, parallel="ring")
    turbo, demo = plan_of(ring, quality="turbo"), plan_of(ring, model="demo", size="128x128")
    assert plan_of(passes, quality="turbo").backends.sparse == "sol"
    assert (turbo.backends.sparse, turbo.workload.approximations.cache.name) == (None, "magcache")
    assert any("stays dense" in notice for notice in turbo.notices)
    assert plan_of(passes, model="demo", size="128x128").needs.graphs
    assert not demo.needs.graphs
    assert any("Graphs are off" in notice for notice in demo.notices)
    monkeypatch.setattr(backends, "fastest", lambda trials, exact: "sage2")
    assert (plan_of(passes).attention, plan_of(ring).attention) == ("sage2", "int8")
    assert any('"sage2" gives way' in notice for notice in plan_of(ring).notices)


def test_times_of_several_ranks_do_not_stand_for_one(runner_on):
    plan = plan_of(runner_on([H100] * 2))
    record_times(plan, {"denoise": 100, "decode": 1})
    assert estimate_seconds(replace(plan, measurements=read_measurements())) == pytest.approx(101)
    assert estimate_seconds(plan_of(runner_on([H100]))) is None


def test_parallel_without_torchrun_says_how_to_start(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as a cluster's launcher leaves it
    assert "Ranks" not in json.loads(CliRunner().invoke(commands, ["generate", *SMALL]).stdout)["plan"]
    result = CliRunner().invoke(commands, ["generate", *SMALL, "--parallel", "ring"])
    assert result.exit_code == 1
    assert "torchrun --nproc-per-node" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["generate", *SMALL, "--parallel", "Ring"], 0, "2 ways by ring"),
        (["generate", *SMALL, "--parallel", "rink"], 1, 'Did you mean "ring"'),
        ([], 1, "Run this without it"),
        (["doctor"], 1, "Run this without it"),
    ],
)
def test_commands_under_torchrun(under_torchrun, arguments, status, message):
    result = CliRunner().invoke(commands, arguments)
    assert result.exit_code == status
    assert message in result.output


def test_ray_under_torchrun_is_refused(under_torchrun):
    with pytest.raises(UserError, match="Use only one"):
        machine_settings({"ray": "local"})


def test_python_callers_under_torchrun_stay_on_their_own(under_torchrun):
    assert not read_machine(Settings(device="cpu")).ranks


def test_several_hosts_are_refused(under_torchrun, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(SystemExit, match="1"):
        run_as_a_rank(commands)
    assert "batch --ray" in capsys.readouterr().err
