"""What one job leaves for the next, or does for it ahead of time. None of it may change a frame."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from models.wan.text import TextEncoder
from models.wan.vae import encode as vae_encoder
from reelwright.runner import Runner
from shared import streamed_model
from shared.memory.store import BlockStore
from shared.monitor import Monitor
from tests.measures import read_pngs

QUICK = {"steps": 2, "frames": 5, "guidance": 1}


@pytest.fixture
def alone(runner, home):
    """The frames of a job in a new runner, with no prompt cached."""

    def alone(job):
        shutil.rmtree(home / "cache" / "prompts")
        return read_pngs(Runner(runner.settings).generate(job).output)

    return alone


def write_lora(path):
    shapes = {"A": (4, 128), "B": (128, 4)}
    names = [f"blocks.{block}.self_attn.v.lora_" for block in range(4)]
    save_file({f"{name}{side}.weight": torch.randn(shapes[side]) / 2 for name in names for side in "AB"}, path)


def test_prompts_are_encoded_together_and_a_photo_once(runner, job_for, saved, clip, spy, alone):
    photo = saved(clip[0])
    prompts = ["a cat", "a dog runs on the beach", "a cat"]
    jobs = [job_for("i2v", **QUICK, image=photo, prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts)]
    texts, photos = spy(TextEncoder, "encode_all"), spy(vae_encoder, "encode")
    pending = [runner.start(runner.prepare(job), Monitor(), later_jobs=jobs[n + 1 :]) for n, job in enumerate(jobs)]
    results = [result() for result in pending]
    assert [[prompt for prompt in call[1] if prompt != "blurry"] for call in texts] == [prompts[:2]]
    assert len(photos) == 1
    assert np.array_equal(read_pngs(results[1].output), alone(jobs[1]))
    for result in results:
        stages = dict(result.seconds)
        assert stages.pop("total") == pytest.approx(sum(stages.values()), rel=0.02, abs=0.05)


def test_a_photo_that_is_edited_in_place_is_encoded_again(runner, job_for, saved, clip, alone):
    job = job_for("i2v", **QUICK, image=saved(clip[0]))
    runner.generate(job)
    shutil.copy(saved(clip[1]), job.image)
    assert np.array_equal(read_pngs(runner.generate(job).output), alone(job))


def test_a_later_prompt_that_gives_nan_does_not_fail_this_job(runner, job_for, monkeypatch):
    encode_all = TextEncoder.encode_all

    def spoiled(encoder, prompts, *rest):
        encoded = zip(prompts, encode_all(encoder, prompts, *rest), strict=True)
        return [(rows * torch.nan if prompt == "a dog" else rows, dropped) for prompt, (rows, dropped) in encoded]

    monkeypatch.setattr(TextEncoder, "encode_all", spoiled)
    good, bad = (job_for("t2v", **QUICK, prompt=prompt) for prompt in ("a cat", "a dog"))
    assert runner.start_attempt(runner.prepare(good), Monitor(), later_jobs=[bad])().status == "done"
    assert "gave NaN" in runner.attempt(runner.prepare(bad), Monitor()).error


def test_loras_stay_ready_until_their_file_their_strength_or_the_plan_changes(runner, job_for, tmp_path, spy, alone):
    write_lora(lora := tmp_path / "ink.safetensors")
    overlays = spy(streamed_model, "overlay")

    def run(strength=1, resident=1):
        """How many blocks' LoRA tensors a job makes. Its frames must be those that it gives alone."""
        job = job_for("t2v", **QUICK, loras=[f"{lora}:{strength}"])
        task = runner.prepare(job)
        memory = replace(task.plan.memory, resident=resident, pinned=3 - resident, mapped=1)
        overlays.clear()
        result = runner.run(replace(task, plan=replace(task.plan, memory=memory)), Monitor())
        made = len(overlays)
        assert np.array_equal(read_pngs(result.output), alone(job))
        return made

    assert [run(), run(), run(strength=0.5), run(strength=0.5, resident=2)] == [4, 0, 4, 4]
    write_lora(tmp_path / "new")
    Path(tmp_path / "new").replace(lora)
    assert run(strength=0.5, resident=2) == 4


def test_another_jobs_loras_are_freed_before_the_text_encoder_runs(runner, job_for, tmp_path, spy):
    write_lora(lora := tmp_path / "ink.safetensors")
    arranged = spy(BlockStore, "arrange")
    runner.generate(job_for("t2v", **QUICK, loras=[str(lora)]))
    store = arranged[0][0]
    held = {"before": len(store.extras)}
    monitor = Monitor(lambda stage, done, total: held.setdefault(stage, len(store.extras)))
    runner.generate(job_for("t2v", **QUICK, prompt="a dog"), monitor)
    assert (held["before"], held["text"]) == (4, 0)
