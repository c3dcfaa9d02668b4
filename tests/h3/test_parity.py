"""Whole jobs on a tiny random H3, beside diffusers' pipeline."""

import numpy as np
import pytest
import torch
from PIL import Image

from models.h3 import runtime
from reelwright.render.encoders import Encoders
from shared.monitor import Monitor
from tests.h3.jobs import job_of, photo, runner_in
from tests.measures import psnr, relative_error

FRAMES = 124  # the fewest that diffusers accepts
STEPS = 3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("size", "keyframes"),
    [
        ((64, 32), ("image", "end_image")),
        slow((64, 32), ()),
        slow((32, 64), ("image",)),
        slow((64, 32), ("end_image",)),
        slow((288, 64), ("image", "end_image")),  # the VAE tiles a side above 256
        slow((32, 288), ()),
    ],
)
def test_a_job_matches_diffusers(tiny_h3, oracle, tmp_path, spy, size, keyframes):
    width, height = size
    images = {key: photo(tmp_path / f"{key}.png", (90, 70), seed) for seed, key in enumerate(keyframes)}
    job = job_of(tiny_h3, size=f"{width}x{height}", frames=FRAMES, steps=STEPS, **images)
    video_calls, sound_calls = spy(Encoders, "decode"), spy(runtime.SoundVae, "decode")
    frames = []
    runner = runner_in(tmp_path)
    runner.stream(runner.prepare(job), Monitor(), frames.append)

    expected = oracle(
        prompt=job.prompt,
        width=width,
        height=height,
        num_frames=FRAMES,
        num_inference_steps=STEPS + 1,
        generator=torch.Generator().manual_seed(job.seed),
        output_type="pt",
        output=["videos", "audio", "latents", "audio_latents"],
        **{{"image": "image", "end_image": "last_image"}[key]: Image.open(path) for key, path in images.items()},
    )
    sound_vae, sound_latents = sound_calls[0]
    errors = {
        "video": relative_error(video_calls[0][1], expected["latents"][0]),
        "audio": relative_error(sound_latents, expected["audio_latents"]),
        "sound": relative_error(torch.from_numpy(sound_vae.decode(sound_latents).samples), expected["audio"][0]),
    }
    decibels = psnr(np.stack(frames), 255 * expected["videos"][0].permute(0, 2, 3, 1))
    print(errors, decibels)
    assert max(errors.values()) < 1e-4
    assert decibels > 45
