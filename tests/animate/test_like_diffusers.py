"""Whole jobs against diffusers' pipeline, on inputs for which the two agree by design."""

from itertools import count

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, DPMSolverMultistepScheduler, WanAnimate2Blocks, WanAnimate2DistilledBlocks
from diffusers.modular_pipelines.wan_animate_2 import denoise
from PIL import Image
from transformers import AutoTokenizer, CLIPVisionModel, UMT5EncoderModel

from models.wan.conditioning.animate import AnimatedDistilled
from shared.weights.checkpoint import map_tensors
from tools.random_animate import TINY, empty_transformer

SEED = 7
STEPS = 3


class OfficialLevels(DPMSolverMultistepScheduler):
    """DPM++ from a noise level of 1, at shift 5."""

    def set_timesteps(self, num_inference_steps, device=None):
        super().set_timesteps(num_inference_steps, device)
        levels = torch.linspace(1, 0, num_inference_steps + 1, dtype=torch.float64)
        levels = 5 * levels / (1 + 4 * levels)
        self.sigmas = levels.float()
        self.timesteps = (1000 * levels[:-1]).long()


def pipeline(folder, distilled):
    transformer = empty_transformer(32, **TINY)
    transformer.load_state_dict(map_tensors(folder / "transformer"), assign=True)
    pipe = (WanAnimate2DistilledBlocks if distilled else WanAnimate2Blocks)().init_pipeline()
    pipe.update_components(
        transformer=transformer,
        scheduler=OfficialLevels(prediction_type="flow_prediction", use_flow_sigmas=True),
        vae=AutoencoderKLWan.from_pretrained(folder / "vae"),
        text_encoder=UMT5EncoderModel.from_pretrained(folder / "text_encoder"),
        tokenizer=AutoTokenizer.from_pretrained(folder / "tokenizer"),
        image_encoder=CLIPVisionModel.from_pretrained(folder / "image_encoder"),
    )
    return pipe


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("distilled", "window"),
    [(False, 5), pytest.param(True, 5, marks=pytest.mark.slow), pytest.param(False, 33, marks=pytest.mark.slow)],
)
def test_two_windows_match_diffusers(make, tiny_animate, saved, monkeypatch, distilled, window):
    image, *video = np.random.default_rng(0).integers(0, 256, (2 * window, 32, 32, 3), np.uint8)
    video[window - 1] = video[0]  # diffusers shows CLIP the video's first frame, and we show it each window's
    monkeypatch.setattr(AnimatedDistilled, "bias", 0.0)  # which diffusers lacks
    folder = tiny_animate(distilled)
    prompts = {"prompt": "a cat walks", "negative_prompt": "blurry"}
    frames, latents = make(
        model=str(folder), image=saved(image), driving_video=saved(np.stack(video)), size="32x32", steps=STEPS,
        frames=len(video), window=window, seed=SEED, skip_layers=None, **prompts,
    )  # fmt: skip

    # Each of our windows has a seed of its own, and continues from a frame that was rounded to bytes.
    seeds = count(SEED)
    expected_latents, expected_frames = [], []
    decode_vae = denoise.decode_vae

    def noise(shape, **_):
        return torch.randn(shape, generator=torch.Generator().manual_seed(next(seeds)))

    def decode(vae, latents):
        pixels = decode_vae(vae, latents)
        expected_latents.append(latents)
        expected_frames.append(127.5 * (pixels[0].permute(1, 2, 3, 0).numpy() + 1))
        pixels[0, :, -1] = torch.tensor(frames[window - 1]).permute(2, 0, 1) / 127.5 - 1
        return pixels

    monkeypatch.setattr(denoise, "randn_tensor", noise)
    monkeypatch.setattr(denoise, "decode_vae", decode)
    pipeline(folder, distilled)(
        image=Image.fromarray(image), driving_video=list(map(Image.fromarray, video)), prompt_ref="a dog", height=32,
        width=32, segment_frame_length=window, num_inference_steps=STEPS, **prompts,
    )  # fmt: skip

    errors = [float((ours - theirs).abs().max()) for ours, theirs in zip(latents, expected_latents, strict=True)]
    print(f"largest difference in each window's latents: {errors}")
    assert len(errors) == 2
    assert max(errors) < 1e-4
    first, second = expected_frames
    assert np.abs(frames - np.concatenate((first, second[1:]))).max() < 0.5 + 255 * 1e-4
