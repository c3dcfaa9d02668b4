"""H3's text encoder and VAEs against diffusers' pipeline, in the Diffusers layout and in ComfyUI's."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition, get_qwen3vl_prompt_embeds
from PIL import Image
from safetensors.torch import load_file, save_file

from models.h3.text import EXTRA_TOKENS, TextEncoder, read_tokenizer
from models.h3.vae import VideoVae
from models.h3.vae_audio import decode_sound
from shared.errors import UserError
from shared.weights.stored import PLAIN
from tests.measures import psnr, relative_error
from tools.random_h3_comfy import write_comfy_set

CPU = torch.device("cpu")
LAYOUTS = "diffusers", "comfy"


def ignore(done, total):
    pass


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def text_encoder(parts):
    return TextEncoder(parts["text_encoder"], parts["tokenizer"], CPU, torch.float32)


def decoded(path, latents, strips=1, dtype=torch.float32, on_progress=ignore):
    return np.stack(list(VideoVae(path, CPU, dtype).decode(latents, PLAIN, strips, path, on_progress)))


def denormalised(vae, latents):
    mean, std = (torch.tensor(vae.config[name]) for name in ("latents_mean", "latents_std"))
    return (latents.movedim(1, -1) * std + mean).movedim(-1, 1)


@pytest.mark.parametrize(("layout", "images"), [("diffusers", 0), ("comfy", 2)])
def test_embeddings_match_transformers_hidden_state_50(layouts, oracle, layout, images):
    prompt, pictures = "A café at dusk, 雨", [picture(64, 32, seed) for seed in range(images)]
    rows, is_picture = text_encoder(layouts[layout]).encode(prompt, pictures, ignore)

    pads = "<|vision_start|>" + 2 * "<|image_pad|>" + "<|vision_end|>"
    text = "".join(f"<Picture {number + 1}>: {pads}" for number in range(images)) + prompt
    tokens = oracle.tokenizer(text, add_special_tokens=False)["input_ids"]
    vision = dict(oracle.processor.image_processor(images=pictures, return_tensors="pt")) if images else None
    with torch.no_grad():
        expected = get_qwen3vl_prompt_embeds(oracle.text_encoder, oracle.processor, tokens, vision)[0]
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=1e-4)
    assert is_picture.tolist() == [token in oracle.tokenizer(pads)["input_ids"] for token in tokens]


def test_the_encoder_holds_no_weights_between_layers_or_after_a_cancel(layouts):
    encoder = text_encoder(layouts["diffusers"])

    def cancel(done, total):
        assert total == 50
        assert all(parameter.is_meta for parameter in encoder._model.parameters())
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encoder.encode("a cat", [], cancel)
    assert not any(module._forward_pre_hooks for module in encoder._model.modules())


def test_what_no_file_holds_is_made_on_the_device(layouts):
    parts, elsewhere = layouts["diffusers"], torch.device("meta")
    encoder = TextEncoder(parts["text_encoder"], parts["tokenizer"], elsewhere, torch.bfloat16)
    buffers = [*encoder._model.buffers(), *VideoVae(parts["vae"], elsewhere, torch.half)._model.buffers()]
    assert {(buffer.device, buffer.dtype) for buffer in buffers} == {(elsewhere, torch.float32)}


def test_speech_tags_are_single_tokens(tiny_h3):
    tokenizer = read_tokenizer(tiny_h3 / "tokenizer", 300)
    first = tokenizer.token_to_id("<d>")
    assert tokenizer.encode("".join(EXTRA_TOKENS)).ids == list(range(first, first + 7))


def test_a_tokenizer_that_would_misnumber_the_speech_tags_is_refused(tiny_h3):
    with pytest.raises(UserError, match="not the tokenizer of this text encoder"):
        read_tokenizer(tiny_h3 / "tokenizer", 151936)


@pytest.mark.parametrize(("prompt", "cause"), [("a <|image_pad|>", "keeps for its pictures"), ("ab" * 3000, "limit")])
def test_a_prompt_that_cannot_be_encoded_is_refused(layouts, prompt, cause):
    with pytest.raises(UserError, match=cause):
        text_encoder(layouts["diffusers"]).encode(prompt, [], ignore)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tiled_keyframe_matches_diffusers(layouts, oracle, layout):
    pixels = torch.from_numpy(np.array(picture(288, 32)))
    latents = VideoVae(layouts[layout]["vae"], CPU, torch.float32).encode([pixels / 127.5 - 1], PLAIN, 1, ignore)
    with torch.no_grad():
        video = pixels.permute(2, 0, 1)[None, :, None]
        expected = encode_vae_condition(oracle.vae, video, oracle.pixel_mean, oracle.pixel_std)[0]
    # A value that lies between two of fp16's may round either way.
    assert ((latents - expected).abs() > 1e-5).float().mean() < 0.01
    torch.testing.assert_close(latents, expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "strips", "shape"),
    [
        ("diffusers", 1, (12, 2, 18)),
        ("comfy", 2, (12, 18, 2)),
        pytest.param("comfy", 3, (7, 18, 18), marks=pytest.mark.slow),
    ],
)
def test_tiled_frames_match_diffusers(layouts, oracle, layout, strips, shape):
    latents = torch.randn(24, *shape, generator=torch.Generator().manual_seed(0))
    frames = decoded(layouts[layout]["vae"], latents, strips)
    with torch.no_grad():
        expected = oracle.vae.decode(denormalised(oracle.vae, latents[None])).sample[0].permute(1, 2, 3, 0)
    expected = (expected * torch.tensor(oracle.pixel_std) + torch.tensor(oracle.pixel_mean)).clamp(0, 1) * 255
    assert len(frames) == (shape[0] - 2) // 5 * 17 + 5
    assert np.abs(frames - expected.numpy()).max() < 0.51


def test_the_16_bit_decoder_is_close_to_the_exact_one(layouts):
    latents = torch.randn(24, 7, 2, 2, generator=torch.Generator().manual_seed(0))
    path = layouts["comfy"]["vae"]
    assert psnr(decoded(path, latents, dtype=torch.bfloat16), decoded(path, latents)) > 55


@pytest.mark.parametrize(("strips", "most_blocks"), [(1, 2), (2, 1)])
def test_with_strips_the_decoder_loads_one_block_at_a_time(layouts, strips, most_blocks):
    vae = VideoVae(layouts["comfy"]["vae"], CPU, torch.float32)
    blocks = vae._model.decoder.transformer_blocks
    loaded = []
    blocks[1].register_forward_pre_hook(lambda *_: loaded.append(sum(not one.scale1.is_meta for one in blocks)))
    frames = vae.decode(torch.zeros(24, 12, 2, 2), PLAIN, strips, layouts["comfy"]["vae"], ignore)
    next(frames)
    frames.close()
    assert loaded == [most_blocks]  # and the second window was never decoded
    assert all(parameter.is_meta for parameter in vae._model.parameters())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sound_matches_diffusers(layouts, oracle, layout):
    latents = torch.randn(2, 32, 5, generator=torch.Generator().manual_seed(0))
    samples = decode_sound(layouts[layout]["audio_vae"], latents, CPU)
    with torch.no_grad():
        expected = oracle.audio_vae.decode(denormalised(oracle.audio_vae, latents)).sample[:, 0]
    assert (expected[0] - expected[1]).std() > 0.01
    torch.testing.assert_close(samples, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("part", ["vae", "audio_vae"])
def test_a_vae_without_its_statistics_is_refused(tiny_h3, tmp_path, part):
    folder = shutil.copytree(tiny_h3 / part, tmp_path / part)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"latents_std": None}), encoding="utf-8")
    with pytest.raises(UserError, match='lacks "latents_std"'):
        decode_sound(folder, torch.zeros(2, 32, 1), CPU) if part == "audio_vae" else VideoVae(folder, CPU, torch.half)


def test_a_damaged_vae_is_named_instead_of_giving_black_frames(layouts, tmp_path):
    tensors = load_file(layouts["comfy"]["vae"])
    tensors["decoder.proj_out.bias"] = tensors["decoder.proj_out.bias"] * torch.nan
    save_file(tensors, tmp_path / "vae.safetensors")
    with pytest.raises(UserError, match=r"NaN.*vae\.safetensors"):
        decoded(tmp_path / "vae.safetensors", torch.zeros(24, 7, 2, 2))


@pytest.mark.gpu
def test_on_a_card_the_quantised_set_gives_what_it_does_on_the_cpu(tmp_path):
    parts = write_comfy_set(tmp_path, full_size=False)
    latents, sound_latents = torch.randn(24, 12, 4, 18), torch.randn(2, 32, 5)

    def results(device, dtype, strips):
        encoder = TextEncoder(parts["text_encoder"], parts["tokenizer"], device, dtype)
        frames = VideoVae(parts["vae"], device, dtype).decode(latents, PLAIN, strips, tmp_path, ignore)
        rows, _ = encoder.encode("a cat", [picture(64, 32)], ignore)
        return rows.float(), np.stack(list(frames)), decode_sound(parts["audio_vae"], sound_latents, device)

    exact_rows, exact_frames, exact_sound = results(CPU, torch.float32, 1)
    rows, frames, sound = results(torch.device("cuda"), torch.bfloat16, 2)
    assert relative_error(rows, exact_rows) < 0.15  # 75 random layers in bf16
    assert psnr(frames, exact_frames) > 50
    assert relative_error(sound, exact_sound) < 0.02
