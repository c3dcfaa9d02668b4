"""An I2V-A14B pass at 1280x720x81 with `sla`, against our dense `fast` pass: python -m benchmarks.trained_sparsity a14b

The weights are random, and all blocks stay on the card. The benchmark fails if `sla` gains less than 2x.
The size `toy` runs anywhere, and only shows that the benchmark works.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.timing import report, seconds
from models.wan.block import build_block
from models.wan.config import TransformerConfig
from models.wan.tokens import grid_of
from models.wan.transformer import WanTransformer
from shared.attention.router import Attention
from shared.attention.sparse.method import load_method
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.weights.conversion import convert_block
from shared.weights.precision import DTYPES
from tools.random_model import random_tensor

# By size: the transformer, and the frames, rows and columns of its latents.
SIZES = {
    "a14b": (TransformerConfig(5120, 13824, 40, layers=40, in_channels=36, sla_width=128), (21, 90, 160)),
    "toy": (TransformerConfig(64, 96, 2, layers=1, in_channels=36, text_dim=32, sla_width=32), (5, 16, 32)),
}
CHUNK = 25216  # what the plan takes for 75,600 tokens when memory is plentiful
PROMPT_ROWS = 128
REPEATS = 3
LEAST_SPEEDUP = 2


def random_model(config: TransformerConfig, precision: str, device: torch.device) -> WanTransformer:
    def random(shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        return {name: random_tensor(name, shape, dtype, device.type) for name, shape in shapes.items()}

    convert = partial(convert_block, linears=DTYPES[precision], compute=torch.bfloat16, device=device)
    blocks = [
        build_block(convert(random(config.block_shapes(name), torch.bfloat16)), config.heads)
        for name in config.block_names()
    ]
    return WanTransformer(config, random(config.stem_shapes(), torch.float32), blocks, torch.bfloat16)


@torch.no_grad()
def measure(size: str, precision: str) -> float:
    """Reports both passes, and returns the speed-up."""
    config, latent = SIZES[size]
    on_card = size != "toy"
    device = torch.device("cuda" if on_card else "cpu")
    model = random_model(config, precision, device)
    latents = torch.randn(1, config.in_channels, *latent, device=device)
    time = model.embed_time(torch.tensor([[932.0]]))
    text = model.embed_text(torch.randn(1, PROMPT_ROWS, config.text_dim))
    one_pass = partial(model.predict, latents, time, text)

    # Without a sparse method, a block leaves `proj_l` unused, and does the work of the stock model's.
    dense = Execution(load_kernels(fused=on_card), Attention("int8"), chunk=CHUNK)
    dense_seconds = seconds(partial(one_pass, dense), REPEATS)
    card = torch.cuda.get_device_name(device) if on_card else "cpu"
    report(f"{size} pass, dense", card=card, precision=precision, seconds=dense_seconds)

    assert config.trained_sparsity is not None
    method = load_method(config.trained_sparsity, grid_of(latents), device)
    sparse_seconds = seconds(partial(one_pass, replace(dense, sparse=method)), REPEATS)
    computed, blocks = method.tally.tolist()
    speedup = dense_seconds / sparse_seconds
    report(f"{size} pass, sla", seconds=sparse_seconds, density=computed / blocks, speedup=speedup)
    return speedup


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--precision", choices=["fp8", "int8"], default="fp8", help="int8 for a card before RTX 40")
    chosen = parser.parse_args(arguments)
    if chosen.size != "toy" and not torch.cuda.is_available():
        parser.error(f"{chosen.size} needs an NVIDIA card")
    torch.manual_seed(0)
    speedup = measure(chosen.size, chosen.precision)
    if chosen.size != "toy" and speedup < LEAST_SPEEDUP:
        sys.exit(f"The pass is {speedup:.2f}x as fast. It must be at least {LEAST_SPEEDUP}x.")


if __name__ == "__main__":
    main()
