"""Plans and whole jobs where little RAM may be pinned, with a stand-in for the driver."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from models.wan.footprint import WanFootprint
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.describe import describe
from reelwright.plan.machine import Machine
from reelwright.runner import Runner
from shared.errors import UserError
from shared.memory.link import Link
from shared.memory.pinning import PinnedMemory, ordinary_buffer, pinned_memory
from shared.memory.plan import CUDA_CONTEXT, GIB, RING, Budget
from shared.memory.system import Host
from shared.monitor import Monitor
from tests.measures import read_pngs


class Driver:
    """Pins up to `limit` bytes, as CUDA's runtime does."""

    def __init__(self):
        self.limit, self.sizes, self.peak, self.refusals = float("inf"), {}, 0, 0

    def cudaHostRegister(self, address, size, flags):
        if sum(self.sizes.values()) + size > self.limit:
            self.refusals += 1
            return 2  # cudaErrorMemoryAllocation
        self.sizes[address] = size
        self.peak = max(self.peak, sum(self.sizes.values()))
        return 0

    def cudaHostUnregister(self, address):
        del self.sizes[address]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(Link, "host_buffer", lambda link, size: pinned_memory.buffer(size, link.device))
    for name, value in vars(PinnedMemory()).items():
        monkeypatch.setattr(pinned_memory, name, value)
    yield driver
    gc.collect()
    assert not driver.sizes


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "boat.png"
    Image.new("RGB", (832, 480)).save(path)
    return str(path)


def lightning_plan(photo, vram, host, **job):
    runner = Runner(Settings(device="cpu"))
    budget = Budget(int(vram * GIB), host.free_ram, CUDA_CONTEXT, pinnable=host.pinnable)
    runner.machine = Machine("cuda:0", "A card", budget, (8, 9), system=host.system)
    return runner.prepare(Job(prompt="a boat", preset="lightning-i2v", image=photo, size="832x480", **job)).plan


def test_a_windows_pc_holds_both_experts_with_40_percent_of_its_ram_pinned(photo):
    plan = lightning_plan(photo, 11, Host("windows", 32 * GIB, 26 * GIB))
    assert (plan.needs.experts, plan.memory.mapped) == (2, 0)
    assert 12.4 * GIB < plan.memory.pinned_bytes <= 12.8 * GIB
    assert f"{plan.memory.pinned_bytes / GIB:.1f} GiB pinned" in describe(plan).text()
    assert plan.smaller().memory.pinned_bytes < 11 * GIB
    assert lightning_plan(photo, 11, Host("linux", 32 * GIB, 26 * GIB)).memory.pageable == 0


def test_both_experts_stay_while_that_reads_less_from_disk_than_taking_turns(photo):
    host = Host("windows", 32 * GIB, 26 * GIB)
    few_steps, many_steps = (lightning_plan(photo, 7, host, steps=steps) for steps in (4, 40))
    assert few_steps.needs.experts == 2
    assert 0 < few_steps.memory.mapped <= 20
    assert (many_steps.needs.experts, many_steps.memory.mapped) == (1, 0)


@given(st.floats(5, 32), st.integers(12, 128), st.sampled_from(["exact", "fast"]))
def test_blocks_loras_and_ring_together_keep_to_the_limit(photo, vram, ram, quality):
    plan = lightning_plan(photo, vram, Host("wsl", ram * GIB, (ram - 4) * GIB), quality=quality)
    needs, memory = plan.needs, plan.memory
    unpinned = memory.pageable + memory.mapped
    pinned = (memory.pinned + RING * bool(unpinned)) * needs.block_bytes + unpinned * needs.lora_bytes
    assert pinned == memory.pinned_bytes <= 0.4 * ram * GIB
    assert pinned + memory.pageable * (needs.block_bytes - needs.lora_bytes) < memory.ram <= (ram - 4) * GIB
    shares = [plan.share(expert) for expert in range(needs.experts)]
    assert tuple(map(sum, zip(*shares, strict=True))) == (memory.resident, memory.pinned, memory.pageable)
    assert all(min(share) >= 0 and sum(share) <= 40 for share in shares)


@pytest.fixture
def run(tiny_wan, tmp_path, monkeypatch, driver):
    """Runs a job whose blocks need converting, on a "card" with room for the two slots and nothing else."""
    for stage in ("to_prepare", "to_denoise", "to_decode"):
        monkeypatch.setattr(WanFootprint, stage, lambda needs, *sizes: 0)
    lora = tmp_path / "style.safetensors"
    shapes = {"A": (16, 128), "B": (128, 16)}
    names = [(f"blocks.{block}.self_attn.q.lora_{side}.weight", side) for block in range(4) for side in shapes]
    save_file({name: torch.randn(shapes[side]) / 8 for name, side in names}, lora)
    options = {"size": "32x32", "frames": 1, "steps": 2, "seed": 3, "format": "png", "precision": "fp8"}
    job = Job(model=str(tiny_wan), prompt="a cat", loras=[str(lora)], **options)

    def run(pinnable_blocks):
        runner = Runner(Settings(device="cpu", output_dir=str(tmp_path / "out")))
        budget = Budget(2 * run.block_bytes, 64 * GIB, pinnable=int(pinnable_blocks * run.block_bytes))
        runner.machine = replace(runner.machine, budget=budget)
        result = runner.run(runner.prepare(job), Monitor())
        del runner
        gc.collect()
        return result

    run.block_bytes = Runner(Settings(device="cpu")).prepare(job).plan.needs.block_bytes
    return run


@pytest.mark.parametrize("blocks", [3.5, 1.2, 0])
@pytest.mark.slow
def test_a_job_pins_no_more_than_it_may_and_writes_no_block_to_disk(run, driver, home, blocks):
    frames = read_pngs(run(blocks).output)
    assert (blocks - 1) * run.block_bytes < driver.peak <= blocks * run.block_bytes
    assert pinned_memory.peak_bytes == driver.peak
    assert not list(home.glob("cache/blocks/*"))
    assert np.array_equal(frames, read_pngs(run(100).output))


@pytest.mark.parametrize("blocks", [3.5, 0])
def test_a_refusal_to_pin_leads_to_a_smaller_plan_for_this_job_and_the_next(run, driver, blocks):
    expected = read_pngs(run(100).output)
    driver.limit = blocks * run.block_bytes
    refused, next_job = run(100), run(100)
    assert driver.refusals == 1
    assert [sum("refused to pin" in notice for notice in job.notices) for job in (refused, next_job)] == [1, 0]
    assert next_job.plan.partition("Time")[0] == refused.plan.partition("Time")[0]
    assert np.array_equal(read_pngs(refused.output), expected)
    assert np.array_equal(read_pngs(next_job.output), expected)


def test_a_refusal_binds_later_plans_even_if_this_one_pins_less(photo):
    plan = lightning_plan(photo, 31, Host("linux", 64 * GIB, 60 * GIB))
    limit = plan.memory.pinned_bytes
    limited = plan.pinning_at_most(limit)
    assert limited.memory == plan.memory
    assert limited.smaller().memory.pinned_bytes <= limit < plan.smaller().memory.pinned_bytes


def test_ram_that_the_system_refuses_is_a_clear_error():
    with pytest.raises(UserError, match=r"--ram.*page file"):
        ordinary_buffer(2**60)
