"""Jobs that are stopped, run out of memory or are watched."""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from models.wan.transformer import WanTransformer
from models.wan.vae import encode as vae_encoder
from reelwright import Job
from reelwright.cli.main import commands
from reelwright.render import encoders
from reelwright.render import resume as saving
from reelwright.runner import Runner
from shared.errors import Cancelled
from shared.monitor import Monitor
from tests.measures import psnr, read_pngs


def stop(runner, job, after):
    def on_progress(stage, done, total):
        if (stage, done) == ("denoise", after):
            raise Cancelled

    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(on_progress))


@pytest.fixture
def saving_every_step(monkeypatch):
    monkeypatch.setattr(saving, "SAVE_EVERY", 0)


@pytest.mark.parametrize(("sampler", "after"), [("unipc", 8), ("unipc", 5), ("dpm++", 3), ("fastwan", 6), ("euler", 1)])
def test_a_job_resumes_from_its_last_saved_step_to_the_same_bits(
    runner, job_for, saved, clip, spy, home, saving_every_step, sampler, after
):
    job = job_for("i2v-experts", image=saved(clip[0]), sampler=sampler, steps=5, frames=9, window=5, overlap=1)
    decoded = spy(encoders.Encoders, "decode")
    expected = read_pngs(runner.generate(job).output)
    stop(runner, job, after)
    passes = spy(WanTransformer, "predict")
    result = Runner(runner.settings).generate(job)
    assert len(passes) == 10 - after
    assert decoded[-1][1].equal(decoded[1][1])
    assert np.array_equal(read_pngs(result.output), expected)
    assert any("An earlier run" in notice for notice in result.notices)
    assert not list(home.glob("cache/latents/*"))


def test_the_rcm_sampler_starts_below_full_noise_and_resumes_to_the_same_bits(runner, job_for, spy, saving_every_step):
    job = job_for("t2v", sampler="rcm", guidance=1, frames=1)
    passes = spy(WanTransformer, "predict")
    expected = read_pngs(runner.generate(job).output)
    noise = torch.randn(passes[0][1].shape, generator=torch.Generator().manual_seed(job.seed))
    assert passes[0][1].allclose(noise * 80 / 81)
    stop(runner, job, 2)
    assert np.array_equal(read_pngs(Runner(runner.settings).generate(job).output), expected)
    assert len(passes) == 8
    assert passes[7][1].equal(passes[3][1])


def test_nothing_is_resumed_once_an_input_file_has_changed(runner, job_for, saved, clip, spy, saving_every_step):
    job = job_for("ti2v", image=saved(clip[0]))
    stop(runner, job, 2)
    Image.fromarray(clip[1]).save(job.image)
    passes = spy(WanTransformer, "predict")
    runner.generate(job)
    assert len(passes) == 4


def test_nothing_is_resumed_once_the_weights_have_changed(runner, job_for, tmp_path, spy, saving_every_step):
    job = job_for("t2v", guidance=1)
    model = shutil.copytree(job.model, tmp_path / "mine")
    job = job.model_copy(update={"model": str(model)})
    stop(runner, job, 2)
    weights = next(model.glob("transformer/*.safetensors"))
    (tmp_path / "new").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    (tmp_path / "new").replace(weights)
    passes = spy(WanTransformer, "predict")
    runner.generate(job)
    assert len(passes) == 4


def test_a_window_that_is_made_again_drops_the_saved_windows_after_it(
    runner, job_for, saved, clip, spy, home, saving_every_step
):
    job = job_for("ti2v", image=saved(clip[0]), steps=2, frames=13, window=5, overlap=1)
    stop(runner, job, 5)
    min(home.glob("cache/latents/*"), key=lambda file: file.stat().st_mtime_ns).unlink()
    passes = spy(WanTransformer, "predict")
    runner.generate(job)
    assert len(passes) == 6


def test_the_same_batch_command_resumes_a_job_without_a_seed(job_for, spy, tmp_path, monkeypatch, saving_every_step):
    def press_ctrl_c(monitor, stage, done, total):
        if (stage, done) == ("denoise", 3):
            raise KeyboardInterrupt

    jobs = tmp_path / "jobs.json"
    jobs.write_text(json.dumps(job_for("t2v", seed=None, guidance=1).given()))
    command = ["batch", str(jobs), "--device", "cpu", "--output-dir", str(tmp_path / "out")]
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "progress", press_ctrl_c)
        assert CliRunner().invoke(commands, command).exit_code == 130
    passes = spy(WanTransformer, "predict")
    assert (CliRunner().invoke(commands, command).exit_code, len(passes)) == (0, 1)


def test_a_short_run_saves_no_step(runner, job_for, home):
    stop(runner, job_for("t2v"), 2)
    assert not list(home.glob("cache/latents/*"))


def test_encoding_that_runs_out_of_memory_goes_on_in_strips(make, saved, clip, spy):
    calls = spy(vae_encoder, "encode", fails=[1])
    assert psnr(make("i2v", image=saved(clip[0])), make("i2v", image=saved(clip[0]))) > 60
    assert [call[3] for call in calls] == [1, 2]


@pytest.mark.slow
def test_previews_show_the_video_and_cost_nothing_unless_watched(runner, spy):
    job = Job(model="demo", prompt="a red square moving left", steps=8, seed=2, format="png")
    fits, previews = spy(encoders, "fit_colours"), []
    brief, watching = job.model_copy(update={"steps": 3, "frames": 1}), Monitor(on_preview=previews.append)
    unwatched = read_pngs(runner.generate(brief).output)
    assert not fits
    assert np.array_equal(read_pngs(runner.generate(brief, watching).output), unwatched)
    expected = read_pngs(runner.generate(job, watching).output)
    assert len(fits) == 1
    assert [(image.shape, image.dtype) for image in previews] == [((16, 16, 3), np.uint8)] * 11
    small = expected[7].reshape(16, 8, 16, 8, 3).mean((1, 3))
    print(f"preview {psnr(previews[-1], small):.1f} dB")
    assert np.corrcoef(previews[-1][..., 0].ravel(), small[..., 0].ravel())[0, 1] > 0.85
    assert psnr(previews[-1], small) > 20
