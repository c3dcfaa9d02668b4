"""Whole jobs against diffusers' pipelines, which are given the official noise levels and CLIP preprocessing."""

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanVACEPipeline,
    WanVideoToVideoPipeline,
)
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import BatchFeature

from models.wan.clip import ImageEncoder
from models.wan.conditioning.pixels import signed, stretched
from reelwright.render.encoders import Encoders
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors
from shared.weights.linear import within
from tests.measures import psnr, relative_error


class OfficialLevels(UniPCMultistepScheduler):
    def set_timesteps(self, num_inference_steps, device=None):
        levels = np.linspace(float(np.float32(0.999)), 0, num_inference_steps + 1)[:-1]
        super().set_timesteps(sigmas=levels, device=device)


def official_clip_input(images, return_tensors):
    images = images if isinstance(images, list) else [images]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    mean, std = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])[
        ..., None, None
    ]
    return BatchFeature({"pixel_values": (F.interpolate(pixels, (224, 224), mode="bicubic") - mean) / std})


@pytest.fixture
def theirs(variant, spy):
    decoded = spy(AutoencoderKLWan, "decode")

    def theirs(pipeline, name, **options):
        scheduler = OfficialLevels(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)
        pipe = pipeline.from_pretrained(variant(name), scheduler=scheduler)
        pipe.image_processor = official_clip_input
        base = {"prompt": "a cat walks", "negative_prompt": "blurry", "height": 32, "width": 64, "guidance_scale": 4}
        base |= {"num_inference_steps": 4} | ({} if "strength" in options else {"num_frames": 9})
        frames = pipe(**base | options, generator=torch.Generator().manual_seed(7), max_sequence_length=512).frames
        mean, std = (torch.tensor(pipe.vae.config[f"latents_{key}"]).view(-1, 1, 1, 1) for key in ("mean", "std"))
        return 255 * frames[0], (decoded[-1][1][0] - mean) / std

    return theirs


@pytest.fixture
def ours(make, spy):
    decoded = spy(Encoders, "decode")
    return lambda name, **options: (make(name, **options), decoded[-1][1])


def assert_same(ours, theirs):
    """In the latents too, as bytes would hide a small fault. Rounding to them alone gives 59 dB."""
    print(f"{psnr(ours[0], theirs[0]):.1f} dB, latents {relative_error(ours[1], theirs[1]):.1e}")
    assert ours[0].shape == theirs[0].shape
    assert psnr(ours[0], theirs[0]) > 55
    assert relative_error(ours[1], theirs[1]) < 2e-5


def assert_other(ours, theirs):
    assert relative_error(ours[1], theirs[1]) > 1e-2


def pictures(frames):
    return [Image.fromarray(frame) for frame in frames]


@pytest.mark.parametrize("name", ["i2v", "ti2v"])
def test_a_start_image(ours, theirs, saved, clip, name):
    expected = theirs(WanImageToVideoPipeline, name, image=Image.fromarray(clip[0]))
    assert_same(ours(name, image=saved(clip[0])), expected)
    assert_other(ours(name, image=saved(clip[1] // 4)), expected)


def test_a_start_and_an_end_image(ours, theirs, saved, clip):
    first, last = clip[0], clip[1] // 2
    expected = theirs(WanImageToVideoPipeline, "flf2v", image=Image.fromarray(first), last_image=Image.fromarray(last))
    assert_same(ours("flf2v", image=saved(first), end_image=saved(last)), expected)
    assert_other(ours("flf2v", image=saved(last), end_image=saved(first)), expected)


def test_ti2v_from_text_alone(ours, theirs):
    assert_same(ours("ti2v"), theirs(WanPipeline, "ti2v"))


def test_two_experts_with_their_own_guidance(ours, theirs):
    expected = theirs(WanPipeline, "t2v-experts", guidance_scale_2=2)
    assert_same(ours("t2v-experts", guidance_low=2, boundary=875), expected)
    assert_other(ours("t2v-experts", guidance_low=4, boundary=875), expected)
    assert_other(ours("t2v-experts", guidance_low=2, boundary=800), expected)


def test_two_experts_between_two_images(ours, theirs, saved, clip):
    first, last = pictures(clip[:2])
    expected = theirs(WanImageToVideoPipeline, "i2v-experts", image=first, last_image=last, guidance_scale_2=1)
    actual = ours("i2v-experts", image=saved(clip[0]), end_image=saved(clip[1]), guidance_low=1, boundary=900)
    assert_same(actual, expected)


def test_vace_with_a_video_a_mask_and_references(ours, theirs, saved, clip):
    video, masks = clip[:9], clip[9:18, :, :, :1].repeat(3, -1)
    references = clip[20, :16, :16], clip[21, :16]  # diffusers prepends them in reverse, unlike the official code
    expected = theirs(
        WanVACEPipeline, "vace", video=pictures(video), mask=pictures(masks), conditioning_scale=0.7,
        reference_images=pictures(references)[::-1],
    )  # fmt: skip
    inputs = {"control_video": saved(video), "reference_images": [*map(saved, references)], "control_scale": 0.7}
    assert_same(ours("vace", **inputs, control_mask=saved(masks)), expected)
    assert_other(ours("vace", **inputs, control_mask=saved(255 - masks)), expected)


def test_vace_with_two_experts_that_each_have_their_own_control_blocks(ours, theirs, saved, clip):
    expected = theirs(WanVACEPipeline, "vace-experts", video=pictures(clip[:9]), guidance_scale_2=2)
    inputs = {"control_video": saved(clip[:9]), "guidance_low": 2}
    assert_same(ours("vace-experts", **inputs), expected)
    assert_other(ours("vace-experts", **inputs, boundary=0), expected)


def test_vace_from_text_alone(ours, theirs):
    assert_same(ours("vace"), theirs(WanVACEPipeline, "vace"))


def test_vace_keeps_a_start_and_an_end_image(ours, theirs, saved, clip):
    video, masks = np.full((9, 32, 64, 3), 0.5, np.float32), np.ones((9, 32, 64, 3), np.float32)
    video[[0, -1]], masks[[0, -1]] = clip[:2] / 255, 0
    expected = theirs(WanVACEPipeline, "vace", video=[video], mask=[masks])
    assert_same(ours("vace", image=saved(clip[0]), end_image=saved(clip[1])), expected)


def test_video_to_video(ours, theirs, saved, clip):
    expected = theirs(WanVideoToVideoPipeline, "t2v", video=pictures(clip[:9]), strength=0.5, num_inference_steps=7)
    assert_same(ours("t2v", video=saved(clip[:9]), strength=0.5, steps=7), expected)
    assert_other(ours("t2v", video=saved(clip[:9]), strength=1, steps=7), expected)


def test_a_single_frame_is_a_still(ours, theirs):
    assert_same(ours("t2v", frames=1), theirs(WanPipeline, "t2v", num_frames=1))


def with_original_names(tensors):
    tensors = within(tensors, "vision_model")
    original = {
        "cls_embedding": tensors["embeddings.class_embedding"][None, None],
        "pos_embedding": tensors["embeddings.position_embedding.weight"][None],
        "patch_embedding.weight": tensors["embeddings.patch_embedding.weight"],
    }
    parts = {"norm1": "layer_norm1", "norm2": "layer_norm2", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
    for leaf in ("weight", "bias"):
        original[f"pre_norm.{leaf}"] = tensors[f"pre_layrnorm.{leaf}"]
        for index in range(3):
            layer, name = within(tensors, f"encoder.layers.{index}"), f"transformer.{index}"
            original |= {f"{name}.{old}.{leaf}": layer[f"{new}.{leaf}"] for old, new in parts.items()}
            original[f"{name}.attn.proj.{leaf}"] = layer[f"self_attn.out_proj.{leaf}"]
            original[f"{name}.attn.to_qkv.{leaf}"] = torch.cat([layer[f"self_attn.{x}_proj.{leaf}"] for x in "qkv"])
    others = {"log_scale": torch.ones(()), "textual.head.0.weight": torch.ones(2, 2)}
    return {f"visual.{name}": tensor.clone() for name, tensor in original.items()} | others


def test_clip_from_one_file_and_not_from_other_names(variant, tmp_path, clip):
    folder, file, cpu = variant("i2v") / "image_encoder", tmp_path / "clip_vision_h.safetensors", torch.device("cpu")
    extras = {"visual_projection.weight": torch.ones(8, 32), "vision_model.embeddings.position_ids": torch.arange(257)}
    torch.save(with_original_names(map_tensors(folder)), original := tmp_path / "models_clip.pth")
    save_file(map_tensors(folder) | extras, file)
    encoders = [ImageEncoder(path, cpu) for path in (folder, file, original)]
    tokens = [encoder.encode(pictures(clip[:2]), lambda done, total: None) for encoder in encoders]
    assert tokens[0].shape == (2, 257, 32)
    assert torch.equal(tokens[1], tokens[0])
    torch.testing.assert_close(tokens[2], tokens[0])
    save_file({"text.weight": torch.ones(2)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=r"other\.safetensors.*clip_vision_h"):
        ImageEncoder(tmp_path / "other.safetensors", cpu)


def test_an_image_is_stretched_bicubically_unless_that_would_distort_it(clip):
    image = Image.fromarray(clip[0])
    expected = F.interpolate(signed(image).permute(2, 0, 1)[None], (64, 112), mode="bicubic")
    assert torch.equal(stretched(image, 64, 112), expected[0].permute(1, 2, 0))
    assert torch.equal(stretched(image, 32, 16), signed(clip[0, :, 24:40]))
