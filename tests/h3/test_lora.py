"""H3's LoRAs in each publisher's layout: what they add to each matrix, and which are refused."""

import pytest
import torch
from safetensors.torch import save_file

from models.h3.checkpoint import open_lora
from models.h3.config import TimePath, TransformerConfig
from models.h3.contents import read_contents, variant_for
from models.h3.lora import inspect_lora
from models.wan.contents import read_contents as read_as_wan
from shared.errors import UserError
from shared.monitor import Monitor
from shared.weights.lora import overlay
from shared.weights.precision import Precision

CPU = torch.device("cpu")
CONFIG = TransformerConfig(dim=48, ffn_dim=64, heads=2, layers=1, refiner_layers=1, text_dim=32)
FULL = TimePath(width=16, hidden=48)
PRUNED = TimePath(width=8, table_rows=1025)


def factors(module, rows, inputs, rank=4, down="lora_A.weight", up="lora_B.weight"):
    return {f"{module}.{down}": torch.randn(rank, inputs), f"{module}.{up}": torch.randn(rows, rank)}


def product(tensors):
    down, up = tensors.values()
    return up @ down


def lightx2v():
    leaves = {"down": "lora_A.default.weight", "up": "lora_B.default.weight"}
    return factors("transformer_blocks.0.attn.to_q", 256, 48, 128, **leaves)


def saved(folder, tensors, name="lora", metadata=None):
    save_file(tensors, folder / f"{name}.safetensors", metadata)
    return folder / f"{name}.safetensors"


def added(path, layer):
    """The matrix that the LoRA adds to one of a block's linears, from the factors that the block is given."""
    lora = open_lora(path, 1.0, CONFIG, FULL, Monitor())
    stored = {f"{layer}.weight": torch.zeros(CONFIG.block_shapes()[f"{layer}.weight"])}
    changes = overlay([lora], "blocks.0.", stored, Precision(torch.float32, torch.float32), CPU)
    return changes[f"{layer}.lora_up"] @ changes[f"{layer}.lora_down"]


@pytest.mark.parametrize(
    ("module", "leaves", "is_interleaved"),
    [
        ("diffusion_model.blocks.0.attn.qkv_proj", ("lora_A.weight", "lora_B.weight"), False),
        ("lora_unet_blocks_0_attn_qkv_proj", ("lora_down.weight", "lora_up.weight"), False),
        ("blocks.0.attn.qkv_proj", ("lora_A.default.weight", "lora_B.default.weight"), True),  # DiffSynth-Studio's
    ],
)
def test_a_fused_lora_is_cut_in_its_trainers_order(tmp_path, module, leaves, is_interleaved):
    tensors = factors(module, 3 * 256, 48, 4, *leaves)
    whole = product(tensors)
    parts = whole.view(2, 3, 128, 48).transpose(0, 1).flatten(1, 2) if is_interleaved else whole.chunk(3)
    path = saved(tmp_path, tensors)
    for letter, expected in zip("qkv", parts, strict=True):
        torch.testing.assert_close(added(path, f"attn.{letter}"), expected)


@pytest.mark.parametrize(("module", "gate"), [("blocks.0.mlp.fc1", 0), ("transformer_blocks.0.ff.net.0.proj", 1)])
def test_the_gate_is_the_first_half_only_in_the_original_layout(tmp_path, module, gate):
    tensors = factors(module, 128, 48)
    path = saved(tmp_path, tensors)
    torch.testing.assert_close(added(path, "ff.gate"), product(tensors).chunk(2)[gate])
    torch.testing.assert_close(added(path, "ff.up"), product(tensors).chunk(2)[1 - gate])


@pytest.mark.parametrize(
    ("name", "metadata", "scale", "has_notice"),
    [
        ("minimax_h3_fl2v_turbo_8step_v1.0_bf16", {"alpha": "8"}, 8 / 128, False),
        ("minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16", None, 1, False),
        ("minimax_h3_fl2v_turbo_4step_v0.1", None, 8 / 128, False),
        ("renamed", None, 1, True),
    ],
)
def test_lightx2vs_loras_get_the_scale_they_were_trained_with(tmp_path, name, metadata, scale, has_notice):
    tensors = lightx2v()
    path = saved(tmp_path, tensors, name, metadata)
    torch.testing.assert_close(added(path, "attn.q"), scale * product(tensors), atol=1e-4, rtol=1e-5)
    assert bool(inspect_lora(path, CONFIG).notices) == has_notice


def test_a_lora_on_the_modulation_fits_a_full_transformer_but_no_pruned_one(tmp_path):
    path = saved(tmp_path, factors("blocks.0.adaln_proj.linear", 18 * 48, FULL.width))
    assert inspect_lora(path, CONFIG, FULL).block_bytes == 0  # it is never part of a streamed block
    with pytest.raises(UserError, match="this transformer is pruned"):
        inspect_lora(path, CONFIG, PRUNED)


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        (factors("blocks.0.self_attn.q", 48, 48), None, "nothing that matches a layer"),
        (lightx2v() | factors("blocks.0.cross_attn.q", 48, 48), None, "2 tensors that match nothing"),
        (factors("blocks.1.mlp.fc2", 48, 64), None, "does not fit"),
        (factors("blocks.0.mlp.fc1", 127, 48), None, "does not fit"),
        (factors("blocks.0.attn.to_gate_compress", 256, 48), None, "FastH3"),
        (lightx2v() | {"proj_out.weight": torch.ones(4, 96, 48)}, None, "PDD"),
        (lightx2v(), {"alpha": "nan"}, "no number"),
    ],
)
def test_a_lora_that_does_not_fit_whole_is_refused(tmp_path, tensors, metadata, cause):
    with pytest.raises(UserError, match=cause):
        inspect_lora(saved(tmp_path, tensors, metadata=metadata), CONFIG)


@pytest.mark.parametrize(
    ("module", "width", "is_h3s"),
    [
        ("transformer_blocks.0.attn.to_q", 5376, True),
        ("diffusion_model.blocks.0.attn.qkv_proj", 5376, True),
        ("transformer_blocks.0.attn.to_q", 3072, False),  # as in Flux and Qwen-Image
    ],
)
def test_a_lora_is_listed_only_if_it_is_h3s(tmp_path, module, width, is_h3s):
    path = saved(tmp_path, factors(module, 8, width))
    assert [one.variant for one in read_contents(path)] == [variant_for("lora", TransformerConfig())] * is_h3s
    assert read_as_wan(path) == ()
