"""Phases, and two experts within the memory at hand."""

import json
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from models.wan.loading import LoadedTransformer
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.describe import describe
from reelwright.plan.machine import Machine
from reelwright.plan.schedule import phases_of
from reelwright.plan.time_estimate import estimate_seconds, record_times
from reelwright.render import transformers
from reelwright.runner import Runner
from shared.errors import UserError
from shared.measurements import read_measurements
from shared.memory.plan import CUDA_CONTEXT, GIB, MIB, Budget
from shared.memory.read_ahead import read_through
from shared.monitor import Monitor
from shared.streamed_model import BlockSource
from tests.measures import psnr, read_pngs
from tests.weights.writers import CONFIG, WRITERS, random_weights


def write_lora(path, dim, rank=4, projections="v"):
    shapes = {"A": (rank, dim), "B": (dim, rank)}
    names = [f"blocks.0.self_attn.{projection}.lora_" for projection in projections]
    save_file({f"{name}{side}.weight": torch.randn(shapes[side]) / 2 for name in names for side in "AB"}, path)
    return str(path)


def task_for(vram, ram, model="wan2.2-i2v-a14b", **job):
    runner = Runner(Settings(device="cpu"))
    runner.machine = Machine("cuda:0", "A card", Budget(int(vram * GIB), int(ram * GIB), CUDA_CONTEXT), (9, 0))
    return runner.prepare(Job(**{"model": model, "prompt": "a boat", "size": "832x480"} | job))


@pytest.fixture
def image(saved, clip):
    return saved(clip[0])


def test_the_official_boundaries_give_the_official_numbers_of_steps(image):
    def lengths(*model, **job):
        return [len(phase.steps) for phase in phases_of(task_for(80, 128, *model, **job).job)]

    assert lengths("wan2.2-t2v-a14b") == [26, 14]
    assert lengths(image=image) == [15, 25]
    assert lengths(image=image, sampler="euler", steps=4, shift=5) == [2, 2]


def test_each_phase_runs_with_its_own_expert_and_loras(make, spy, tmp_path):
    first, second = (Path(write_lora(tmp_path / f"{name}.safetensors", 64)) for name in "ab")
    plain, calls = make("t2v-experts"), spy(LoadedTransformer, "running")
    loras = [{"path": first, "strength": [1, 0.5, 0.5, 0]}, {"path": second, "strength": 0.8, "expert": "low"}]
    assert psnr(make("t2v-experts", loras=loras, boundary=875), plain) < 45
    assert [list(call[1]) for call in calls] == [
        [(first, 1)], [(first, 0.5)], [(first, 0.5), (second, 0.8)], [(second, 0.8)],
    ]  # fmt: skip
    assert calls[0][0] is calls[1][0] is not calls[2][0] is calls[3][0]
    assert np.array_equal(make("t2v-experts"), plain)


def test_experts_stay_loaded_between_jobs_or_take_turns_to_the_same_result(runner, job_for, spy):
    task, ahead = runner.prepare(job_for("t2v-experts")), spy(transformers, "reading_ahead")
    expected = read_pngs(runner.run(task, Monitor()).output)
    low = task.model.locations.get("transformer_low")
    assert [[file.parent for file in files] for files, _ in ahead] == [[low], []]
    loads = spy(BlockSource, "load")
    runner.run(task, Monitor())
    assert not loads
    assert not ahead[2][0]

    held = []
    monitor = Monitor(lambda stage, done, total: held.append(len(runner._models.placed)))
    memory = replace(task.plan.memory, resident=1, pinned=1)
    in_turn = replace(task.plan, needs=replace(task.plan.needs, experts=1), memory=memory)
    assert np.array_equal(read_pngs(runner.run(replace(task, plan=in_turn), monitor).output), expected)
    assert max(held) == 1
    assert [file.parent for file in ahead[4][0]] == [low]


@pytest.mark.parametrize(("layout", "suffix"), [("kijai", "safetensors"), ("gguf-k", "gguf")])
def test_quantised_experts_with_a_lora_pair_give_the_video_of_their_real_values(
    runner, job_for, tiny_wan, image, tmp_path, layout, suffix
):
    sources = [{part: str(tiny_wan / part) for part in ("text_encoder", "tokenizer", "vae")} for _ in range(2)]
    for part, expert in [("transformer", "high"), ("transformer_low", "low")]:
        packed, real = tmp_path / f"{expert}.{suffix}", tmp_path / f"real-{expert}.safetensors"
        save_file(WRITERS[layout](packed, random_weights(replace(CONFIG, in_channels=36))), real)
        sources[0][part], sources[1][part] = str(packed), str(real)
        lora = write_lora(tmp_path / f"look_{expert}_noise.safetensors", CONFIG.dim)
    clips, needs = [], []
    for index, parts in enumerate(sources):
        model = tmp_path / f"{index}.json"
        model.write_text(json.dumps({"base": "wan2.2-i2v-a14b", "name": "Tiny", "sources": parts}))
        job = job_for("t2v", image=image, loras=[lora], frames=5, guidance=1, sampler="euler")
        task = runner.prepare(job.model_copy(update={"model": str(model)}))
        assert [(len(phase.steps), len(phase.loras)) for phase in phases_of(task.job)] == [(2, 1), (2, 1)]
        clips.append(read_pngs(runner.run(task, Monitor()).output))
        needs.append(task.plan.needs)
    assert psnr(*clips) > 60
    assert (needs[0].block_bytes < needs[1].block_bytes / 3) == (suffix == "gguf")
    assert (needs[0].to_denoise(8, 1) > needs[1].to_denoise(8, 1)) == (suffix == "gguf")


def test_reading_ahead_stops_at_its_limit_or_when_told(tmp_path):
    files, over = [tmp_path / name for name in "abc"], Event()
    for file in files[::2]:
        file.write_bytes(bytes(1000))
    assert [read_through(files, limit, over) for limit in (-1, 1500, 5000)] == [0, 1500, 2000]
    over.set()
    assert read_through(files, 5000, over) == 0


def test_i2v_a14b_with_a_lora_pair_fits_8_and_24_gib(image, tmp_path):
    loras = [
        {"path": write_lora(tmp_path / f"{expert}.safetensors", 5120, 64, "qkvo"), "expert": expert}
        for expert in ("high", "low")
    ]
    plain = task_for(8, 24, image=image, steps=4, sampler="euler", guidance=1, guidance_low=1).plan
    plan = task_for(8, 24, image=image, steps=4, sampler="euler", guidance=1, guidance_low=1, loras=loras).plan
    print(describe(plan).text())
    assert plan.needs.block_bytes - plain.needs.block_bytes == pytest.approx(4 * 2 * 64 * 5120 * 2, rel=0.01)
    assert (plan.backends.precision, plan.needs.experts, plan.memory.strips) == ("fp8", 2, 1)
    assert plan.memory.mapped < 10
    assert plan.spare_ram() > 10 * GIB
    assert task_for(8, 64, image=image).plan.needs.experts == 2


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(3, 48), st.floats(4, 80), st.sampled_from(["exact", "fast"]))
def test_the_experts_shares_keep_to_both_budgets(image, vram, ram, quality):
    try:
        plan = task_for(vram, ram, image=image, quality=quality).plan
    except UserError as error:
        assert "does not fit" in str(error)
        return
    shares = [plan.share(expert) for expert in range(plan.needs.experts)]
    assert tuple(map(sum, zip(*shares, strict=True))) == (plan.memory.resident, plan.memory.pinned, 0)
    assert all(min(share) >= 0 and sum(share) <= 40 for share in shares)
    assert plan.memory.vram <= vram * GIB
    assert plan.memory.ram <= ram * GIB


def test_memory_follows_the_window_and_its_references_and_time_the_whole_video(image, saved, clip):
    def plan(**job):
        return task_for(24, 64, "wan2.1-vace-1.3b", window=81, overlap=1, **job).plan

    short, long = plan(frames=81), plan(frames=801)
    assert long.memory.vram == short.memory.vram
    assert plan(frames=801, control_video=saved(clip)).memory.ram - short.memory.ram < 256 * MIB
    assert plan(frames=81, reference_images=[image] * 2).needs.tokens == 23 * 30 * 52
    assert plan(frames=25, control_video=saved(clip)).memory.ram - plan(frames=25).memory.ram > 28 * MIB
    record_times(short, {"denoise": 100.0, "decode": 5.0})
    assert estimate_seconds(replace(long, measurements=read_measurements())) == pytest.approx(1050)
