"""Whole jobs on the CPU when memory is short or runs out."""

import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from models.wan.block import Block
from models.wan.text import TextEncoder
from models.wan.transformer import WanTransformer
from models.wan.vae import decode
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.planner import Plan
from reelwright.runner import Runner
from shared.errors import Cancelled, UserError
from shared.memory.device import recognising_oom
from shared.monitor import Monitor
from shared.streamed_model import BlockSource
from tests.measures import psnr, read_pngs

EVERY_CALL = range(sys.maxsize)


@pytest.fixture
def job(tiny_wan):
    return Job(model=str(tiny_wan), prompt="a cat", size="32x64", frames=5, steps=4, seed=3, format="png")


@pytest.fixture
def runner(tmp_path):
    return Runner(Settings(device="cpu", output_dir=str(tmp_path / "out")))


def with_memory(plan, **changes):
    return replace(plan, memory=replace(plan.memory, **changes))


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_streamed_equals_resident(runner, job, home, precision):
    task = runner.prepare(job.model_copy(update={"precision": precision}))
    expected = read_pngs(runner.run(task, Monitor()).output)
    plan = with_memory(task.plan, resident=1, pinned=1, mapped=2, together=True)
    assert np.array_equal(read_pngs(runner.run(replace(task, plan=plan), Monitor()).output), expected)
    assert len(list(home.glob("cache/blocks/*"))) == (2 if precision == "fp8" else 0)


def test_running_out_goes_on_from_the_last_finished_step(runner, job, spy, monkeypatch):
    expected = read_pngs(runner.generate(job).output)
    monkeypatch.setattr(Plan, "smaller", lambda plan: with_memory(plan, resident=0, pinned=4, chunk=5))
    passes = spy(WanTransformer, "predict", fails=[3])
    result = runner.generate(job)
    assert len(passes) == 5
    assert psnr(read_pngs(result.output), expected) > 60
    assert sum("ran out of memory" in notice for notice in result.notices) == 1


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
@pytest.mark.parametrize(("owner", "name"), [(WanTransformer, "predict"), (decode, "_to_bytes")])
def test_the_drivers_own_out_of_memory_is_survived(runner, job, monkeypatch, owner, name, error):
    original = getattr(owner, name)

    def fails_once(*arguments):
        monkeypatch.setattr(owner, name, original)
        raise error

    monkeypatch.setattr(owner, name, fails_once)
    monkeypatch.setattr(Plan, "smaller", lambda plan: with_memory(plan, resident=0, pinned=4))
    assert sum("ran out of memory" in notice for notice in runner.generate(job).notices) == 1


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(torch.AcceleratorError), recognising_oom():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def test_running_out_on_every_plan_ends_with_a_clear_error(runner, job, spy):
    spy(WanTransformer, "predict", fails=EVERY_CALL)
    with pytest.raises(UserError, match="even on the smallest plan"):
        runner.generate(job)


def test_a_decode_that_runs_out_goes_on_in_strips(runner, job, spy):
    expected = read_pngs(runner.generate(job).output)
    spy(decode, "_to_bytes", fails=[3])
    strips = spy(decode, "decode_strip")
    assert psnr(read_pngs(runner.generate(job).output), expected) > 60
    assert len(strips) == 1 + 2


def test_a_failed_decode_is_rerun_without_denoising(runner, job, spy, monkeypatch, home):
    expected = read_pngs(runner.generate(job).output)
    working = decode.decode_strip
    spy(decode, "decode_strip", fails=EVERY_CALL)
    with pytest.raises(UserError, match=r"latents are kept.*--seed 3"):
        runner.generate(job)
    monkeypatch.setattr(decode, "decode_strip", working)
    passes = spy(WanTransformer, "predict")
    assert np.array_equal(read_pngs(Runner(runner.settings).generate(job).output), expected)
    assert not passes
    assert not list(home.glob("cache/latents/*"))


def test_models_stay_loaded_and_prompts_encoded_across_seeds_and_attention_modes(runner, job, spy):
    runner.generate(job.model_copy(update={"attention": "int8"}))
    loads, encodings = spy(BlockSource, "load"), spy(TextEncoder, "encode_all")
    for attention in ("sdpa", "int8"):
        assert runner.generate(job.model_copy(update={"seed": 4, "attention": attention})).attention == attention
    assert loads == encodings == []


def test_cancel_stops_within_a_block(runner, job, spy):
    blocks = spy(Block, "forward")
    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(is_cancelled=lambda: len(blocks) >= 10))
    assert len(blocks) == 10


def test_cancel_stops_a_decode_within_a_frame(runner, job, spy):
    frames = spy(decode, "_to_bytes")
    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(is_cancelled=lambda: len(frames) >= 2))
    assert len(frames) == 2


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_ram_levels_off(runner, job, count):
    ram = []
    for seed in range(count):
        runner.generate(job.model_copy(update={"seed": seed, "prompt": f"a cat {seed}", "steps": 1, "format": "mp4"}))
        ram.append(psutil.Process().memory_info().rss)
    assert ram[-1] - ram[count // 4] < 24 * 2**20
