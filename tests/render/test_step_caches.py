import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from models.wan.block import Block
from models.wan.transformer import WanTransformer
from reelwright import Job, calibrate
from reelwright.catalogue.definition import bundled_files
from reelwright.catalogue.model import find_model
from reelwright.catalogue.step_cache_constants import bundled_constants, calibration_file, constants_of
from reelwright.render import resume as saving
from reelwright.runner import Runner
from shared.errors import Cancelled, UserError
from shared.monitor import Monitor
from shared.sampling.caches import StepCache, TeaCache
from tests.measures import psnr, read_pngs, relative_error

WITHOUT_CONSTANTS = {"wan2.1-flf2v-14b", "wan2.1-vace-14b", "wan2.2-fastwan-5b"}
WITHOUT_CONSTANTS |= {
    id for id in bundled_files() if any(word in id for word in ("turbowan", "minimax", "fun", "animate"))
}


@pytest.fixture
def cached(runner, job_for):
    """A job whose model is calibrated to skip two steps of every three."""

    def cached(name, **options):
        job = job_for(name, **{"steps": 8} | options)
        path = calibration_file(runner.prepare(job).model)
        path.parent.mkdir(parents=True, exist_ok=True)
        rule = {"threshold": 1, "most_skips": 2, "retention": 0, "conditional": [1], "unconditional": [1]}
        path.write_text(json.dumps({"version": 1, "origin": "a test", "magcache": rule}))
        return job.model_copy(update={"cache": "magcache"})

    return cached


def cache_of(runner, model, **options):
    big = replace(runner.machine.budget, vram=2**40, ram=2**40)
    runner.machine = replace(runner.machine, budget=big)
    return runner.prepare(Job(model=model, prompt="a", **options)).plan.workload.approximations.cache


@pytest.mark.parametrize("steps", [50, 23])
@pytest.mark.parametrize("model", ["wan2.1-t2v-1.3b", "wan2.1-t2v-14b", "wan2.2-ti2v-5b"])
def test_magcache_skips_what_its_published_loop_does(runner, model, steps):
    constants, expected = bundled_constants(model).magcache, set()
    ratios = np.array(constants.conditional)[np.round(np.arange(steps) * 49 / (steps - 1)).astype(int)]
    ratio, error, count = 1, 0, 0
    for step in range(int(steps * constants.retention), steps):
        ratio, count = ratio * ratios[step], count + 1
        error += abs(1 - ratio)
        if error < constants.threshold and count <= constants.most_skips:
            expected.add(step)
        else:
            ratio, error, count = 1, 0, 0
    cache = cache_of(runner, model, steps=steps, cache="magcache")
    assert cache.skipped(range(steps), [], 1) == expected
    assert len(cache.skipped(range(steps), [], 2)) == len(expected) > steps / 4


def test_teacache_skips_what_its_published_loop_does(runner, job_for, spy):
    heads, task = spy(WanTransformer, "_run_head"), runner.prepare(job_for("t2v", steps=20, guidance=1))
    published = cache_of(runner, "wan2.1-t2v-14b", cache="teacache")
    assert (published.rule.threshold, published.rule.coefficients[0]) == (0.1, -303318.725)
    cache = StepCache(TeaCache(1.0, (0.5, 1.0, 0.01)), published.exempt)
    workload = replace(task.plan.workload, approximations=replace(task.plan.workload.approximations, cache=cache))
    result = runner.run(replace(task, plan=replace(task.plan, workload=workload)), Monitor())
    signals, total, expected = [call[2][0, :6] for call in heads], 0, []
    for step in range(5, 20):
        change = (signals[step] - signals[step - 1]).abs().mean() / signals[step - 1].abs().mean()
        total += np.polyval(cache.rule.coefficients, float(change))
        if total < 1.0:
            expected.append(step)
        else:
            total = 0
    assert result.skipped_steps == expected and 0 < len(expected) < 15


def test_each_expert_keeps_its_first_steps_and_an_image_has_its_own_ratios(runner, saved, clip):
    assert cache_of(runner, "wan2.2-t2v-a14b", quality="turbo").exempt == {*range(10), *range(26, 31)}
    assert cache_of(runner, "wan2.2-i2v-a14b", quality="turbo", image=saved(clip[0])).exempt == set(range(17))
    assert cache_of(runner, "wan2.2-ti2v-5b", quality="turbo").rule.ratios[0][1] == 0.99505
    assert cache_of(runner, "wan2.2-ti2v-5b", quality="turbo", image=saved(clip[0])).rule.ratios[0][1] == 0.99512


def test_no_model_inherits_another_ones_constants(tiny_wan):
    for id in bundled_files():
        assert find_model(id).definition.caches == (None if id in WITHOUT_CONSTANTS else id)
        assert bool(constants_of(find_model(id)).magcache) == (id not in WITHOUT_CONSTANTS)
    assert find_model(str(tiny_wan)).definition.caches is None


@pytest.mark.parametrize(("name", "attention"), [("t2v", "sdpa"), ("vace", "sdpa"), ("t2v", "sol")])
def test_a_skipped_step_adds_each_passes_own_residual(runner, cached, monkeypatch, name, attention):
    added = []
    embed_patches, run_head = WanTransformer._embed_patches, WanTransformer._run_head

    def embedding(model, layer, latents, tokens):
        x = embed_patches(model, layer, latents, tokens)
        if layer is model.patch_embedding:
            embedding.latest = x.clone()
        return x

    def head(model, x, *rest):
        added.append(x - embedding.latest)
        return run_head(model, x, *rest)

    monkeypatch.setattr(WanTransformer, "_embed_patches", embedding)
    monkeypatch.setattr(WanTransformer, "_run_head", head)
    result = runner.generate(cached(name, attention=attention, dense_steps=1 if attention == "sol" else None))
    added = torch.stack(added).unflatten(0, (8, 2))
    assert result.skipped_steps == [1, 2, 4, 5, 7]
    assert [step for step in range(1, 8) if relative_error(added[step], added[step - 1]) < 1e-5] == [1, 2, 4, 5, 7]
    assert relative_error(added[1, 0], added[1, 1]) > 1e-3


def test_skipped_steps_run_no_block_and_leave_nothing_to_the_next_job(runner, cached, make, spy):
    job, blocks = cached("t2v"), spy(Block, "forward")
    first = read_pngs(runner.generate(job).output)
    assert len(blocks) == 3 * 2 * 4
    runner.generate(job.model_copy(update={"prompt": "a dog", "size": "32x32"}))
    assert np.array_equal(read_pngs(runner.generate(job).output), first)
    assert psnr(make("t2v", steps=8), first) < 60


def test_no_residual_crosses_experts_windows_loras_or_skipped_layers(runner, cached, saved, clip, tmp_path):
    def skipped(name, **options):
        return runner.generate(cached(name, **options)).skipped_steps

    assert skipped("i2v-experts", image=saved(clip[0]), boundary=950, steps=5, shift=6) == [1, 3, 4]
    assert skipped("ti2v", window=5, overlap=1, steps=2) == [1, 3]
    assert skipped("t2v", skip_layers=[1], skip_span=(0.25, 0.5)) == [1, 3, 5, 6]
    assert skipped("t2v", cfg_zero_steps=1, steps=4) == [2, 3]
    lora = {"lora_A.weight": torch.randn(2, 128), "lora_B.weight": torch.randn(128, 2)}
    save_file({f"blocks.0.self_attn.q.{name}": x for name, x in lora.items()}, tmp_path / "l.safetensors")
    assert skipped("t2v", loras=[f"{tmp_path / 'l.safetensors'}:1,0.5"], steps=4) == [1, 3]


@pytest.mark.parametrize("after", [1, 2, 3, 4])
@pytest.mark.slow
def test_a_stopped_job_resumes_to_the_same_bits(runner, cached, monkeypatch, after):
    def stop(stage, done, total):
        if (stage, done) == ("denoise", after):
            raise Cancelled

    job = cached("t2v", attention="sol")
    monkeypatch.setattr(saving, "SAVE_EVERY", 0)
    expected = read_pngs(runner.generate(job).output)
    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(stop))
    result = Runner(runner.settings).generate(job)
    assert np.array_equal(read_pngs(result.output), expected)
    assert f"to step {3 * (after >= 3)}: it goes on" in " ".join(result.notices)


@pytest.mark.parametrize("failing_pass", [2, 4, 6, 8])
@pytest.mark.slow
def test_so_does_one_that_runs_out_of_memory(runner, cached, spy, monkeypatch, failing_pass):
    job = cached("t2v")
    expected = runner.generate(job)
    monkeypatch.setattr(type(runner.prepare(job).plan), "smaller", lambda plan: plan)
    spy(WanTransformer, "_run_head", fails=[failing_pass])
    result = runner.generate(job)
    assert np.array_equal(read_pngs(result.output), read_pngs(expected.output))
    assert result.skipped_steps == expected.skipped_steps and "ran out of memory" in " ".join(result.notices)


def test_a_model_without_constants_is_refused_until_it_is_calibrated(runner, job_for, tiny_wan, monkeypatch):
    for cache in ("teacache", "magcache"):
        with pytest.raises(UserError, match=f"no constants for {cache}"):
            runner.prepare(job_for("t2v", cache=cache))
    task = runner.prepare(job_for("t2v", quality="turbo", steps=10))
    assert task.plan.workload.approximations.cache is None and "so every step runs" in " ".join(task.notices)

    residuals, residual_of = [], WanTransformer._residual
    monkeypatch.setattr(WanTransformer, "_residual", lambda *a: residuals.append(residual_of(*a)) or residuals[-1])
    monkeypatch.setattr(calibrate, "load_settings", lambda: runner.settings)
    calibrate.main([str(tiny_wan), "a cat", "--size", "32x32", "--frames", "5", "--steps", "3"])
    ratios = runner.prepare(job_for("t2v", cache="magcache", steps=3)).plan.workload.approximations.cache.rule.ratios
    norms = torch.stack(residuals).unflatten(0, (3, 2)).norm(dim=3)
    assert torch.tensor(ratios).T[1:].allclose((norms[1:] / norms[:-1]).mean(2), atol=1e-5)


def test_a_damaged_calibration_is_named(runner, cached):
    job = cached("t2v")
    path = calibration_file(runner.prepare(job).model)
    path.write_text(path.read_text().replace("[1]", "[]"))
    with pytest.raises(UserError, match=f"{path.name}.*conditional"):
        runner.prepare(job)
