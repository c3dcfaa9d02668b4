"""H3's files as users have them: which part each holds, and that every layout gives the same weights."""

import json
import shutil
from math import prod

import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from models.family import ForeignFile
from models.h3.checkpoint import map_transformer
from models.h3.config import TimePath, TransformerConfig
from models.h3.contents import check_part, identify_parts, read_contents, variant_for
from models.h3.part_sizes import text_encoder_bytes, vae_peak_bytes
from models.h3.text import TextEncoder
from models.h3.text_config import TextConfig, read_text_config
from models.h3.transformer_files import read_config, read_time_path
from models.h3.vae import VideoVae
from models.h3.vae_audio import empty_decoder
from models.h3.vae_config import AudioVaeConfig, VideoVaeConfig, read_audio_config, read_video_config
from models.wan.contents import read_contents as read_as_wan
from shared.errors import UserError
from shared.weights.checkpoint import real_values
from shared.weights.mapping import map_as_stored
from tests.weights import writers
from tools import h3_layouts
from tools.hollow import write_hollow
from tools.random_h3 import TINY_TRANSFORMER, byte_tokenizer
from tools.random_h3_comfy import FILES, comfy_set, write_comfy_set, write_safetensors
from tools.random_model import random_tensor

CPU = torch.device("cpu")
WEIGHTS = "transformer", "text_encoder", "vae", "audio_vae"


def values(path):
    return real_values(map_transformer(path), CPU, torch.float32)


def diffusers_weights(**changes):
    with torch.device("meta"):
        empty = MiniMaxH3Transformer3DModel(**TINY_TRANSFORMER | {"num_layers": 1} | changes).state_dict()
    torch.manual_seed(0)
    return {name: random_tensor(name, tensor.shape, torch.float32) for name, tensor in empty.items()}


def saved(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return path


def test_diffusers_halves_are_value_then_gate(tiny_h3):
    stored, ours = map_as_stored(tiny_h3 / "transformer"), values(tiny_h3 / "transformer")
    joined = torch.cat([ours["blocks.1.ff.up.weight"], ours["blocks.1.ff.gate.weight"]])
    assert torch.equal(joined, stored["transformer_blocks.1.ff.net.0.proj.weight"])


@pytest.mark.parametrize(
    ("name", "interleaved"),
    [
        ("minimax_h3_fl2va_bf16.safetensors", False),
        ("FL2VA/transformer/model.safetensors", True),
        ("my merge (interleaved).safetensors", True),
        ("MiniMax-H3-FL2VA_bf16 stacked.safetensors", False),
    ],
)
def test_each_layout_gives_the_diffusers_folders_weights(tiny_h3, tmp_path, name, interleaved):
    original = h3_layouts.original_transformer(map_as_stored(tiny_h3 / "transformer"), interleaved)
    file = saved(tmp_path / name, original)
    path = file.parent if "/" in name else file
    torch.testing.assert_close(values(path), values(tiny_h3 / "transformer"), atol=0, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_sizes_of_trained_rows_tell_the_order_whatever_the_name(tmp_path, interleaved):
    weights = diffusers_weights(num_attention_heads=8)
    weights["transformer_blocks.0.attn.to_v.weight"] *= 0.7
    expected = values(saved(tmp_path / "diffusers.safetensors", weights))
    original = h3_layouts.original_transformer(weights, interleaved)
    for name in ("MiniMax-H3-FL2VA_bf16.safetensors", "finetune.safetensors"):
        torch.testing.assert_close(values(saved(tmp_path / name, original)), expected, atol=0, rtol=0)


def test_an_order_that_nothing_shows_is_refused(layouts, tmp_path):
    path = shutil.copy(layouts["comfy"]["transformer"], tmp_path / "MiniMax-H3-FL2VA_bf16.safetensors")
    with pytest.raises(UserError, match='Put "stacked" or "interleaved" into its name'):
        map_transformer(path)


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize(
    "writer",
    ["convrot", "nvfp4"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("scaled-newer", "w6a8", "mixed-smoothed", "gguf-k")],
)
def test_quantised_matrices_are_cut_with_their_scales(tmp_path, writer, order):
    original = h3_layouts.original_transformer(diffusers_weights(hidden_size=256, ffn_dim=192))
    path = tmp_path / f"{order}.{'gguf' if 'gguf' in writer else 'safetensors'}"
    real = writers.WRITERS[writer](path, original)
    plain = saved(tmp_path / f"plain {order}.safetensors", real)
    torch.testing.assert_close(values(path), values(plain), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("layout", ["diffusers", "comfy"])
def test_each_part_is_known_by_its_contents(layouts, layout):
    parts = layouts[layout]
    config = read_config(parts["transformer"])
    for part in WEIGHTS:
        (contents,) = read_contents(parts[part])
        assert (contents.part, contents.variant) == (part, variant_for(part, config))
        assert read_as_wan(parts[part]) == ()
        check_part(part, parts[part], config)
        for other in set(WEIGHTS) - {part}:
            with pytest.raises(UserError, match="is not"):
                check_part(other, parts[part], config)


@pytest.mark.parametrize("part", WEIGHTS)
def test_a_missing_tensor_is_named(layouts, tmp_path, part):
    tensors = load_file(layouts["comfy"][part])
    del tensors[max(name for name in tensors if name.endswith(("fc2.weight", "ff.w2.bias", "conv_pre.bias")))]
    with pytest.raises(UserError, match="1 missing"):
        read_contents(saved(tmp_path / "cut.safetensors", tensors))


def test_a_model_is_found_in_its_folder_or_its_transformers_file(tiny_h3, layouts, tmp_path):
    assert identify_parts(tiny_h3) == layouts["diffusers"]
    assert identify_parts(layouts["comfy"]["transformer"]) == {"transformer": layouts["comfy"]["transformer"]}
    with pytest.raises(UserError, match="video VAE, not a transformer"):
        identify_parts(layouts["comfy"]["vae"])
    for foreign in (tmp_path, write_hollow(tmp_path / "a/wan.safetensors", writers.CONFIG.shapes())):
        with pytest.raises(ForeignFile):
            identify_parts(foreign)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("minimax_h3_ref2va_pruned_int8_convrot", {}, "Ref2VA"),
        ("fast", {"blocks.0.attn.to_gate_compress.weight": torch.ones(2, 2)}, "FastH3"),
        ("few steps", {"final_layer.video_out.weight": torch.ones(4 * 96, 48)}, "PDD"),
    ],
)
def test_other_kinds_of_h3_are_refused_by_name(layouts, tmp_path, name, changes, cause):
    path = saved(tmp_path / f"{name}.safetensors", load_file(layouts["comfy"]["transformer"]) | changes)
    with pytest.raises(UserError, match=cause):
        read_contents(path)


@pytest.mark.parametrize(
    ("added", "fits"), [({151668: "</think>"}, True), ({151668: "</think>", 151669: "<|audio|>"}, False), ({}, False)]
)
def test_only_qwen3s_tokenizer_is_taken(tmp_path, added, fits):
    tokens = [{"id": id, "content": token} for id, token in added.items()]
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"added_tokens": tokens, "model": {"merges": []}}, indent=2), encoding="utf-8")
    assert bool(read_contents(file)) == fits


@pytest.mark.slow
def test_the_tiny_quantised_set_is_whole(tmp_path):
    parts = write_comfy_set(tmp_path, full_size=False, written_layers=1)
    stored = load_file(parts["transformer"])
    assert [bool(stored[f"blocks.{layer}.mlp.fc1.weight"].any()) for layer in (0, 1)] == [True, False]
    config = read_config(parts["transformer"])
    for part, path in parts.items():
        check_part(part, path, config)
    encoder = TextEncoder(parts["text_encoder"], parts["tokenizer"], CPU, torch.float32)
    rows, _ = encoder.encode("ab", [], lambda done, total: None)
    assert rows.shape == (2, config.text_dim) and 0.1 < rows.std() < 100


@pytest.mark.slow
def test_comfyuis_default_set_has_the_published_sizes_and_loads_on_the_meta_device(tmp_path):
    parts = {part: tmp_path / name for part, name in FILES.items()}
    counts = {}
    for part, tensors in comfy_set(full_size=True, device="meta").items():
        write_safetensors(parts[part], tensors)
        counts[part] = len(tensors)
    assert counts == dict(zip(WEIGHTS, (932, 2054, 562, 917), strict=True))  # as an owner of the files reports them
    published = dict(zip(WEIGHTS, (20_970_379_616, 15_687_142_551, 5_207_808_496, 605_254_808), strict=True))
    assert {part: parts[part].stat().st_size for part in WEIGHTS} == pytest.approx(published, rel=1e-4)

    assert read_config(parts["transformer"]) == TransformerConfig()
    assert read_time_path(parts["transformer"]) == TimePath(width=8, table_rows=1025)
    assert read_text_config(parts["text_encoder"]) == TextConfig()
    assert read_video_config(parts["vae"]) == VideoVaeConfig()
    assert read_audio_config(parts["audio_vae"]) == AudioVaeConfig()
    assert map_transformer(parts["transformer"])["blocks.49.ff.up.weight"].shape == (14336, 5376)

    def shapes(model):
        return {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}

    byte_tokenizer(151669 - len(byte_tokenizer())).save_pretrained(parts["tokenizer"])
    encoder = TextEncoder(parts["text_encoder"], parts["tokenizer"], CPU, torch.bfloat16)
    assert shapes(encoder._model) | {"language_model.embed_tokens.weight": (151936, 5120)} == TextConfig().shapes()
    vae = VideoVae(parts["vae"], CPU, torch.float16)
    assert sum(map(prod, shapes(vae._model).values())) == sum(map(prod, VideoVaeConfig().shapes().values()))
    assert shapes(empty_decoder(AudioVaeConfig())) == AudioVaeConfig().shapes()


@pytest.mark.slow
def test_the_real_diffusers_shapes_are_the_default_configs(tmp_path):
    with torch.device("meta"):
        transformer = MiniMaxH3Transformer3DModel().state_dict()
        audio_vae = AutoencoderKLMiniMaxH3Audio().state_dict()
        audio_vae |= dict.fromkeys(["latents_mean", "latents_std"], torch.ones(32))
    assert sum(tensor.numel() for tensor in transformer.values()) == 33_122_992_896
    write_safetensors(tmp_path / "transformer.safetensors", transformer)
    write_safetensors(tmp_path / "audio.safetensors", audio_vae)
    assert read_config(tmp_path / "transformer.safetensors") == TransformerConfig()
    assert read_audio_config(tmp_path / "audio.safetensors") == AudioVaeConfig()


def test_the_encoders_and_vaes_fit_a_small_card_before_they_are_downloaded(tmp_path):
    files = {part: tmp_path / part for part in FILES}
    gib = [vae_peak_bytes(files, TransformerConfig(), 768, 1344, 2, strips, True) / 2**30 for strips in (1, 2, 4)]
    assert 6 > gib[0] > 4.5 and 2 > gib[1] >= gib[2] > 0.7
    assert text_encoder_bytes(files, TransformerConfig(), 2, 3000) < 2 * 2**30
