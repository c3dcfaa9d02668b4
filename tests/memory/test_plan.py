import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.describe import describe
from reelwright.plan.machine import Machine, read_machine
from reelwright.plan.time_estimate import estimate_seconds, record_times
from reelwright.runner import Runner
from shared.errors import UserError
from shared.memory import system
from shared.memory.plan import CUDA_CONTEXT, GIB


def plan_for(vram, ram=64, capability=(8, 9), machine=None, **job):
    runner = Runner(Settings(device="cpu"))
    budget = replace(
        runner.machine.budget, vram=int(vram * GIB), ram=int(ram * GIB), context=CUDA_CONTEXT, unified=False
    )
    runner.machine = Machine("cuda:0", "A card", budget, capability, **machine or {})
    return runner.prepare(Job(**{"model": "wan2.1-t2v-14b", "prompt": "a boat", "size": "832x480"} | job)).plan


def test_a_large_card_holds_everything():
    memory = plan_for(24).memory
    assert (memory.resident, memory.chunk, memory.strips, memory.together) == (40, 32760, 1, True)
    assert memory.keeps_text_keys


def test_the_small_savings_give_way_before_a_resident_block_does():
    memory = plan_for(17.3).memory
    assert (memory.resident, memory.together, memory.keeps_text_keys) == (40, False, False)


@pytest.mark.parametrize(("vram", "size"), [(4, "832x480"), (6, "1280x720")])
def test_14b_streams_through_a_small_card_in_full_speed_chunks(vram, size):
    memory = plan_for(vram, size=size).memory
    assert memory.resident < 2
    assert memory.mapped == 0
    assert memory.chunk > 7000


def test_short_ram_reads_blocks_from_disk_once_for_both_passes():
    memory = plan_for(4, ram=12).memory
    assert memory.mapped > 0
    assert memory.pinned > 20
    assert memory.together


@given(
    st.floats(1, 40), st.floats(2, 80), st.sampled_from([(7, 5), (8, 6), (8, 9)]), st.sampled_from(["exact", "fast"]),
    st.sampled_from(["wan2.1-t2v-1.3b", "wan2.1-t2v-14b"]), st.sampled_from(["320x192", "832x480", "1280x720"]),
)  # fmt: skip
def test_a_plan_keeps_to_its_budget_and_a_refusal_names_what_fits(vram, ram, capability, quality, model, size):
    job = {"quality": quality, "model": model, "size": size}
    try:
        plan = plan_for(vram, ram, capability, **job)
    except UserError as error:
        nearest = re.findall(r"--(size|frames) (\w+)", str(error))
        assert nearest or "No size would" in str(error)
        for key, value in nearest:
            assert plan_for(vram, ram, capability, **job | {key: value}).memory.vram <= vram * GIB
        return
    memory = plan.memory
    assert memory.vram <= vram * GIB
    assert memory.ram <= ram * GIB
    assert memory.resident + memory.pinned + memory.mapped == plan.needs.blocks
    assert (smaller := plan.smaller()) is None or smaller.memory.vram < memory.vram


def test_offload_off_refuses_what_only_streaming_could_fit():
    with pytest.raises(UserError, match=r"does not fit in 8\.0 GiB of VRAM.*--offload auto"):
        plan_for(8, machine={"offload": "off"})


def test_graphs_are_chosen_only_where_launches_are_the_limit():
    assert plan_for(24, model="demo", size="128x128").needs.graphs
    assert not plan_for(24, model="demo", size="128x128", steps=1).needs.graphs
    assert not plan_for(24, model="demo", size="128x128", machine={"graphs": "off"}).needs.graphs
    assert not plan_for(24).needs.graphs
    assert plan_for(24, machine={"graphs": "on"}).needs.graphs


def test_the_time_estimate_scales_from_what_this_card_has_done():
    plan = plan_for(24, steps=10)
    assert "Time: not measured yet" in describe(plan).text()
    record_times(plan, {"denoise": 100.0, "decode": 5.0})
    record_times(plan, {"denoise": 300.0, "decode": 9.0})
    assert estimate_seconds(plan_for(24, steps=20)) == pytest.approx(205)
    assert "Time: about 0:00:55" in describe(plan_for(24, steps=10, guidance=1)).text()
    assert estimate_seconds(plan_for(24, steps=10, size="1280x720")) > 300
    assert estimate_seconds(plan_for(24, model="demo", size="128x128")) is None


@pytest.mark.parametrize(
    ("folder", "limit", "used"),
    [("", "memory.max", "anon"), ("jobs", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_container_limit_beats_the_hosts_memory(tmp_path, monkeypatch, folder, limit, used):
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: type("Host", (), {"available": 128 * GIB}))
    group = tmp_path / "sys/fs/cgroup" / folder
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/jobs/night\n")
    (group / "memory.stat").write_text(f"{used} {GIB}\nfile {4 * GIB}\n")
    (group / limit).write_text(f"{8 * GIB}\n")
    assert system.free_ram(tmp_path) == 7 * GIB
    (group / limit).write_text("max\n")
    assert system.free_ram(tmp_path) == 128 * GIB


def test_flags_override_what_is_free():
    budget = read_machine(Settings(device="cpu", vram=3, ram=500)).budget
    assert (budget.vram, budget.ram) == (3 * GIB, 500 * GIB)
