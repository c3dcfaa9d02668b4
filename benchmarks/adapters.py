"""What a LoRA and packed GGUF weights cost a step at 832x480x81: python -m benchmarks.adapters

It times four blocks of the 14B shape, all in VRAM: on all tokens at once, and in four chunks, as on a small GPU.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import relative_error, report, seconds
from models.wan.block import build_block
from models.wan.config import TransformerConfig
from models.wan.transformer import WanTransformer
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.weights.checkpoint import real_values
from shared.weights.conversion import convert_block
from shared.weights.linear import within
from shared.weights.lora import LoraWeights, overlay
from shared.weights.lora_keys import Change
from shared.weights.precision import DTYPES, Precision
from tools.random_model import random_tensor
from tools.random_weights import is_block_matrix, random_blocks, random_lora

CONFIG = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=4)
LATENT = (1, 16, 21, 60, 104)
CHUNKS = (None, 8192)
RANK = 64
REPEATS = 7


def lora_for(config: TransformerConfig, device: str) -> LoraWeights:
    changes = {}
    for name, shape in config.shapes().items():
        if is_block_matrix(name, shape):
            module = f"diffusion_model.{name.removesuffix('.weight')}"
            keys = {role: f"{module}.lora_{role}.weight" for role in ("down", "up")}
            changes[name] = Change(keys | {"alpha": f"{module}.alpha"})
    return LoraWeights(random_lora(config.shapes(), RANK, device), changes, 1.0)


def model_of(
    config: TransformerConfig, weights: Mapping[str, Tensor], precision: str, loras: list[LoraWeights]
) -> WanTransformer:
    types, device, blocks = Precision(DTYPES[precision], torch.bfloat16), weights["head.modulation"].device, []
    for name in config.block_names():
        base = within(weights, name)
        converted = convert_block(base, types.linears, types.compute, device)
        blocks.append(build_block(converted | overlay(loras, f"{name}.", base, types, device), config.heads))
    return WanTransformer(config, weights, blocks, types.compute)


def main(
    config: TransformerConfig = CONFIG,
    latent: tuple[int, ...] = LATENT,
    device: str = "cuda",
    timed: Callable[[Callable[[], object], int], float] = seconds,
) -> None:
    packed = {
        name: random_blocks("Q4_K", *shape, device)
        if is_block_matrix(name, shape)
        else random_tensor(name, shape, torch.float32, device)
        for name, shape in config.shapes().items()
    }
    matrices = {name: tensor for name, tensor in packed.items() if tensor.dtype == torch.uint8}
    plain = packed | real_values(matrices, torch.device(device), torch.bfloat16)
    latents, text = torch.randn(latent, device=device), torch.randn(1, 512, config.text_dim, device=device)
    for what, limit, precision, weights, loras in [
        (f"rank-{RANK} LoRA on fp8", 0.08, "fp8", plain, [lora_for(config, device)]),
        (f"rank-{RANK} LoRA on int8", 0.08, "int8", plain, [lora_for(config, device)]),
        ("Q4_K against bf16", 0.15, "bf16", packed, []),
        ("Q4_K against fp8", None, "fp8", packed, []),
    ]:
        base, other = model_of(config, plain, precision, []), model_of(config, weights, precision, loras)
        inputs = latents, base.embed_time(torch.tensor([[937.0]])), base.embed_text(text)
        attention = Attention("int8" if precision != "bf16" and device == "cuda" else "sdpa")
        for chunk in CHUNKS:
            run = Execution(load_kernels(fused=device == "cuda"), attention, chunk=chunk)
            passes = [partial(model.predict, *inputs, run) for model in (base, other)]
            before, after = (timed(work, REPEATS) for work in passes)
            report(
                what,
                chunk=chunk,
                base_ms_a_block=1000 * before / config.layers,
                cost=after / before - 1,
                limit=limit,
                difference=relative_error(passes[1](), passes[0]()),
            )


if __name__ == "__main__":
    main()
