import numpy as np
import pytest
import torch
from click.testing import CliRunner
from diffusers import UniPCMultistepScheduler, WanPipeline

from models.wan.text import clean
from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.cli.main import commands
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.errors import UserError
from tests.measures import psnr, read_pngs


class OfficialLevels(UniPCMultistepScheduler):
    def set_timesteps(self, num_inference_steps, device=None):
        levels = np.linspace(float(np.float32(0.999)), 0, num_inference_steps + 1)[:-1]
        super().set_timesteps(sigmas=levels, device=device)


def test_generate_matches_diffusers_and_another_prompt_does_not(tiny_wan, tmp_path):
    scheduler = OfficialLevels(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)
    expected = WanPipeline.from_pretrained(tiny_wan, scheduler=scheduler)(
        "a cat walks on the grass", "blurry", height=32, width=48, num_frames=9, num_inference_steps=6,
        guidance_scale=5.0, generator=torch.Generator().manual_seed(7), max_sequence_length=512,
    ).frames[0]  # fmt: skip

    def ours(prompt):
        flags = "--size 48x32 --frames 9 --steps 6 --guidance 5 --shift 5 --seed 7 --negative-prompt blurry"
        flags += " --precision fp32 --attention sdpa --format png --device cpu"
        places = ["--model", str(tiny_wan), "--output-dir", str(tmp_path / prompt)]
        assert CliRunner().invoke(commands, ["generate", prompt, *places, *flags.split()]).exit_code == 0
        (folder,) = (tmp_path / prompt).iterdir()
        return read_pngs(folder)

    assert psnr(ours("a cat walks on the grass"), expected * 255) > 55
    assert psnr(ours("a dog runs on the beach"), expected * 255) < 45


def test_one_nan_fails_the_job_at_that_step(tiny_wan, tmp_path, monkeypatch):
    predict, steps = WanTransformer.predict, []

    def poisoned(*arguments, **keywords):
        velocity = predict(*arguments, **keywords)
        steps.append(None)
        if len(steps) == 2:
            velocity[0, 0, 0, 0, 0] = torch.nan
        return velocity

    monkeypatch.setattr(WanTransformer, "predict", poisoned)
    job = Job(model=str(tiny_wan), prompt="a cat", size="32x32", frames=1, steps=4, attention="sdpa")
    with pytest.raises(UserError, match=r'step 2 of 4, with attention "sdpa"'):
        Runner(Settings(output_dir=str(tmp_path / "out"))).generate(job)
    assert len(steps) == 2
    assert not list((tmp_path / "out").iterdir())


def test_prompts_are_cleaned_as_the_official_code_does():
    assert clean(" 过曝\uff0c静态 &amp;amp;\r\n  Cat ") == "过曝,静态 & Cat"


def test_an_overlong_prompt_gets_a_notice_also_from_the_cache(tiny_wan, tmp_path):
    job = Job(model=str(tiny_wan), prompt="cat " * 520, size="16x16", frames=1, steps=1)
    for _ in range(2):
        result = Runner(Settings(output_dir=str(tmp_path))).generate(job)
        assert any("last 9 tokens" in notice for notice in result.notices)
