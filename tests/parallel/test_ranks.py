"""Whole jobs on two and three ranks with gloo, against the same jobs in one process."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image
from safetensors.torch import save_file

from models.wan.block import Block
from reelwright import Job
from reelwright.catalogue.step_cache_constants import calibration_file
from reelwright.job.settings import RankSettings, Settings
from reelwright.render import resume as saving
from reelwright.render.encoders import Encoders
from reelwright.runner import Runner
from shared.errors import Cancelled
from shared.monitor import Monitor
from tests.measures import relative_error
from tests.memory.test_footprint import LiveBytes
from tests.parallel.worlds import fail_once_in_a_block, world_of
from tools import random_model

STRATEGIES = "ulysses", "ring", "guidance"
BASE = {"prompt": "a cat walks", "negative_prompt": "blurry", "size": "80x16", "frames": 17, "steps": 2, "seed": 7}
BASE |= {"guidance": 4, "shift": 5, "precision": "fp32", "format": "png"}  # 25 tokens
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
# On three ranks, one of the two teams of "guidance" attends by Ulysses.
a_sample = pytest.mark.parametrize("strategy", ["guidance", pytest.param("ring", marks=pytest.mark.slow)])


@pytest.fixture(scope="module", params=[2, 3])
def world(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with world_of(request.param, home):
        yield SimpleNamespace(ranks=request.param, home=home)


@pytest.fixture(scope="module")
def given(tiny_wan, tmp_path_factory):
    """Models and inputs. Five heads divide among neither two ranks nor three, and `tiny_wan`'s two leave one idle."""
    folder = tmp_path_factory.mktemp("given")
    torch.manual_seed(0)
    shutil.copytree(tiny_wan, folder / "t2v", ignore=shutil.ignore_patterns("transformer"))
    with torch.device("meta"):
        five = WanTransformer3DModel(
            num_attention_heads=5, attention_head_dim=32, text_dim=32, ffn_dim=96, num_layers=3
        )
    random_model.write_transformer(folder / "t2v" / "transformer", five, torch.float32)
    (folder / "two-heads").symlink_to(tiny_wan)
    for name in ("i2v", "t2v-experts", "ti2v", "vace"):
        random_model.write_tiny_variant(folder / name, name, tiny_wan)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 80, 3), np.uint8)).save(folder / "image.png")
    shapes = {"A": (4, 160), "B": (160, 4)}
    lora = {f"blocks.1.self_attn.k.lora_{side}.weight": torch.randn(shape) / 2 for side, shape in shapes.items()}
    save_file(lora, folder / "lora.safetensors")
    return folder


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def run(world, given, references, tmp_path, monkeypatch):
    """A job's result and latents. Without a strategy it runs in one process."""
    monkeypatch.setenv("REELWRIGHT_HOME", str(world.home))
    decoded = []

    def decode(encoders, latents):
        decoded.append(latents)
        job = decode.job
        yield from np.full((latents.shape[1] * 4 - 3, job.height, job.width, 3), 100, np.uint8)

    monkeypatch.setattr(Encoders, "decode", decode)
    monkeypatch.setattr("reelwright.render.pipeline.record_times", lambda plan, seconds: None)

    def run(strategy, model="t2v", memory=None, monitor=None, **options):
        options |= {key: str(given / options[key]) for key in ("image", "loras", "reference_images") if key in options}
        job = Job(model=str(given / model), **BASE | options)
        if strategy is None and job in references:
            return references[job]
        machine = {"device": "cpu", "output_dir": str(tmp_path)}
        runner = Runner(
            RankSettings(ranks=world.ranks, parallel=strategy, **machine) if strategy else Settings(**machine)
        )
        if job.cache:
            path = calibration_file(runner.prepare(Job(model=job.model, prompt="a", size="80x16", frames=5)).model)
            path.parent.mkdir(parents=True, exist_ok=True)
            rule = {"threshold": 1, "most_skips": 2, "retention": 0, "conditional": [1], "unconditional": [1]}
            path.write_text(json.dumps({"version": 1, "origin": "a test", "magcache": rule}))
        task = runner.prepare(job)
        task = replace(task, plan=replace(task.plan, memory=replace(task.plan.memory, **memory or {})))
        decode.job, decoded[:] = task.job, []
        result = runner.attempt(task, monitor or Monitor())
        outcome = SimpleNamespace(result=result, plan=task.plan, latents=torch.cat(decoded, 1) if decoded else None)
        return outcome if strategy else references.setdefault(job, outcome)

    return run


def difference(split, alone):
    assert split.result.error is None
    return float((split.latents - alone.latents).abs().max())


@every_strategy
@pytest.mark.parametrize(("model", "memory"), [("t2v", {}), ("two-heads", {"chunk": 31})])
@pytest.mark.slow
def test_an_odd_number_of_tokens_gives_the_latents_of_one_process(run, world, strategy, model, memory):
    split, alone = run(strategy, model, memory, size="80x80", steps=3), run(None, model, size="80x80", steps=3)
    print(f"{world.ranks} ranks, {strategy}, {model}: {difference(split, alone):.1e}")
    assert difference(split, alone) < 1e-4
    assert alone.plan.needs.tokens == 125
    assert split.plan.needs.tokens == (125 if strategy == "guidance" else -(-125 // world.ranks))


STREAMED = {"resident": 1, "pinned": 1, "mapped": 1, "together": True}
FEATURES = {
    # Of 13 and 12 tokens, and of 9, 8 and 8, the longer would make one chunk more.
    "chunks, streaming and a LoRA": ({"loras": "lora.safetensors:1,0.5"}, STREAMED | {"chunk": 4}),
    "a step cache": ({"cache": "magcache", "steps": 5}, {}),
    "NAG and skipped layers": ({"nag_scale": 5, "skip_layers": [1], "skip_span": (0, 1), "cfg_zero_star": True}, {}),
    "experts at two guidances": ({"model": "t2v-experts", "guidance_low": 1, "cfg_zero_steps": 1, "steps": 4}, {}),
    "timesteps for each token": ({"model": "ti2v", "size": "160x32", "image": "image.png"}, {}),
    "VACE": ({"model": "vace", "frames": 13, "reference_images": "image.png", "sampler": "fastwan"}, {}),
    "windows of two lengths": ({"model": "i2v", "image": "image.png", "window": 9, "frames": 13}, {}),
}


@a_sample
@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_gives_the_latents_of_one_process(run, strategy, feature):
    options, memory = FEATURES[feature]
    split, alone = run(strategy, memory=memory, **options), run(None, **options)
    assert difference(split, alone) < 1e-4
    assert split.result.skipped_steps == alone.result.skipped_steps == ([1, 2, 4] if "cache" in options else [])


@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.slow
def test_8_bit_attention_is_as_close_to_exact_as_in_one_process(run, strategy):
    split, alone, exact = run(strategy, attention="int8"), run(None, attention="int8"), run(None)
    assert split.result.attention == "int8"
    assert 0 < relative_error(split.latents, exact.latents) < 1.5 * relative_error(alone.latents, exact.latents)


def test_sparse_attention_runs_where_each_rank_has_all_tokens(run, world):
    if world.ranks > 2:
        pytest.skip("a team of two would split the tokens")
    split, alone = (run(how, size="160x160", attention="sparge", dense_steps=0) for how in ("auto", None))
    assert difference(split, alone) < 1e-4
    assert split.result.density < 1


@a_sample
@pytest.mark.parametrize("rank", ["first", "last"])
def test_when_one_rank_runs_out_of_memory_all_go_on_with_less(run, world, monkeypatch, strategy, rank):
    order = world.home / f"fault-{0 if rank == 'first' else world.ranks - 1}"
    alone = run(None)
    monkeypatch.setattr(Block, "forward", fail_once_in_a_block(world.home / "fault-0"))
    monkeypatch.setattr(
        "reelwright.plan.planner.Plan.smaller", lambda plan: replace(plan, memory=replace(plan.memory, chunk=5))
    )
    order.write_text(f"memory {4 if strategy == 'guidance' else 7}")  # in the second step
    split = run(strategy)
    assert not order.exists()
    assert difference(split, alone) < 1e-4
    assert "Chunks of 5 " in split.result.plan
    assert any("ran out of memory" in notice for notice in split.result.notices)


@pytest.mark.parametrize(("fault", "message"), [("user", "Rank 1: a bad file"), ("bug", "Rank 1: KeyError: 'a bug'")])
def test_another_ranks_fault_fails_that_job_alone(run, world, fault, message):
    (world.home / "fault-1").write_text(f"{fault} 1")
    assert run("guidance").result.error.endswith(message)
    assert difference(run("guidance"), run(None)) < 1e-4


def test_a_stopped_job_goes_on_from_rank_0s_saved_step(run, monkeypatch):
    alone, steps = run(None), []
    monkeypatch.setattr(saving, "SAVE_EVERY", 0)
    stopping = Monitor(lambda *progress: steps.append(progress), is_cancelled=lambda: ("denoise", 1, 2) in steps)
    with pytest.raises(Cancelled):
        run("ulysses", monitor=stopping)
    split = run("ring")
    assert difference(split, alone) < 1e-4
    assert any("to step 1" in notice for notice in split.result.notices)


@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.parametrize("chunk", [pytest.param(125, marks=pytest.mark.slow), 625])
def test_the_plan_allows_for_what_the_exchange_holds(run, world, references, monkeypatch, strategy, chunk):
    peaks, forward = [], Block.forward

    def measured(*arguments):
        with LiveBytes() as tensors:
            forward(*arguments)
        peaks.append(tensors.peak)

    monkeypatch.setattr(Block, "forward", measured)
    references.clear()  # the job in one process has to run, to be measured
    options = {"steps": 1, "guidance": 1, "memory": {"chunk": chunk}}
    run(None, size="80x400", **options)
    alone, peaks[:] = min(peaks), []
    needs = run(strategy, size=f"{80 * world.ranks}x400", **options).plan.needs
    print(world.ranks, strategy, chunk, alone, peaks, needs.to_exchange(chunk, world.ranks))
    assert needs.tokens == 625
    assert min(peaks) <= alone + needs.to_exchange(chunk, world.ranks)
