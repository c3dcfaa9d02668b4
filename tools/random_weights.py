"""Random packed and 8-bit weights and LoRAs, for tests (tiny) and benchmarks (the real shapes)."""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shared.kernels.plain import FP8, LARGEST, quantise
from shared.kernels.rotation import group_for
from shared.kernels.unpack.twin import unpack
from shared.kernels.unpack.types import COMFY_PACKINGS, PACKINGS
from tools.random_model import random_tensor

# For each GGUF type: the byte offset of each fp16 scale or minimum in a block, and a value that centres the weights.
HALVES = {
    "Q8_0": {0: 1.0},
    "Q5_1": {0: 1.0, 2: -15.5},
    "Q5_0": {0: 1.0},
    "Q4_1": {0: 1.0, 2: -7.5},
    "Q4_0": {0: 1.0},
    "Q6_K": {208: 1.0},
    "Q5_K": {0: 1.0, 2: 15.5},
    "Q4_K": {0: 1.0, 2: 7.5},
    "Q3_K": {108: 1.0},
    "Q2_K": {80: 1.0, 82: 1.5},
}


def random_blocks(kind: str, rows: int, columns: int, device: str = "cpu") -> Tensor:
    """A random matrix packed in the GGUF type `kind`, scaled so that activations stay near 1."""
    packing = PACKINGS[kind]
    packed = torch.randint(256, (rows, columns // packing.values, packing.bytes), dtype=torch.uint8, device=device)
    halves, sizes = packed.view(torch.float16), 0.5 + torch.rand(packed.shape[:2], device=device)
    for at, size in HALVES[kind].items():
        halves[..., at // 2] = size * sizes
    gain = columns**-0.5 / unpack(packed[:16], torch.float32).std()
    for at in HALVES[kind]:
        halves[..., at // 2] = halves[..., at // 2].float() * gain
    return packed


def random_comfy_layer(kind: str, rows: int, columns: int, device: str = "cpu", group: int = 16) -> dict[str, Tensor]:
    """The tensors of a linear in one of `COMFY_PACKINGS`, without its marker. They keep activations near 1.

    `group` is the number of inputs that share a scale, in the two formats whose group size is not fixed.
    """
    packing, gain = COMFY_PACKINGS[kind], columns**-0.5
    rows, columns = (count + -count % packing.padding for count in (rows, columns))
    codes = torch.randint(256, (rows, columns * packing.bits // 8), dtype=torch.uint8, device=device)

    def near(size: float, *shape: int) -> Tensor:
        return size * (0.5 + torch.rand(shape, device=device))

    groups = columns // packing.padding
    tiled = rows + -rows % 128, groups + -groups % 4
    if kind == "mxfp8":
        exponents = near(gain / 64, *tiled).log2().round() + 127
        values = (64 * torch.randn(rows, columns, device=device)).clamp(-448, 448)
        return {"weight": values.to(FP8), "weight_scale": exponents.byte().view(torch.float8_e8m0fnu)}
    if kind == "nvfp4":
        return {"weight": codes, "weight_scale": near(100, *tiled).to(FP8), "weight_scale_2": near(gain / 300)}
    if kind == "convrot_w4a4":
        return {"weight": codes.view(torch.int8), "weight_scale": near(gain / 5, rows)}
    return {
        "weight": codes.view(torch.int8),
        "weight_s_rel": near(96 / 2 ** (packing.bits - 1), rows, columns // group).to(FP8),
        "weight_s_channel": near(gain / 60, rows),
    }


def is_block_matrix(name: str, shape: Sequence[int]) -> bool:
    return name.startswith("blocks.") and len(shape) == 2


def random_scaled_fp8(shapes: Mapping[str, Sequence[int]], device: str = "cpu") -> dict[str, Tensor]:
    """A transformer in ComfyUI's scaled layout, on the CPU."""
    tensors = {"scaled_fp8": torch.zeros(2).to(FP8)}
    for name, shape in shapes.items():
        values = random_tensor(name, shape, torch.float32, device)
        if is_block_matrix(name, shape):
            scale = values.abs().max() / LARGEST[FP8]
            tensors[name.replace(".weight", ".scale_weight")] = scale.view(1).cpu()
            values = values.div_(scale).to(FP8)
        tensors[name] = values.cpu()
    return tensors


def random_rotated_int8(shapes: Mapping[str, Sequence[int]], device: str = "cpu") -> dict[str, Tensor]:
    """A transformer as ComfyUI's `int8_convrot` files store it, on the CPU. All but the blocks' matrices is fp16."""
    tensors = {}
    for name, shape in shapes.items():
        values = random_tensor(name, shape, torch.float16, device)
        if is_block_matrix(name, shape):
            module, group = name.removesuffix(".weight"), group_for(shape[1])
            values, scale, _ = quantise(values, torch.int8, group)
            assert scale is not None
            marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group})
            tensors[f"{module}.weight_scale"] = scale.cpu()
            tensors[f"{module}.comfy_quant"] = torch.tensor(list(marker.encode()), dtype=torch.uint8)
        tensors[name] = values.cpu()
    return tensors


def random_lora(shapes: Mapping[str, Sequence[int]], rank: int, device: str = "cpu") -> dict[str, Tensor]:
    """A random LoRA for every matrix of every block, with ComfyUI's key names."""
    tensors = {}
    for name, shape in shapes.items():
        if is_block_matrix(name, shape):
            module = f"diffusion_model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_down.weight"] = random_tensor("weight", (rank, shape[1]), torch.bfloat16, device)
            tensors[f"{module}.lora_up.weight"] = random_tensor("weight", (shape[0], rank), torch.bfloat16, device)
            tensors[f"{module}.alpha"] = torch.tensor(rank // 8)
    return tensors
