"""One transformer pass at 832x480x81 beside diffusers: python -m benchmarks.forward 14b

The peers are diffusers' defaults and, if its packages are installed, `fastest_peer`.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from benchmarks import fastest_peer
from benchmarks.checkpoints import SIZES, empty_transformer
from benchmarks.timing import relative_error, report, timed
from models.wan.block import build_block
from models.wan.config import TEXT_ROWS, TransformerConfig
from models.wan.names import with_official_names
from models.wan.transformer import WanTransformer
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.weights.conversion import convert_block
from shared.weights.linear import within
from shared.weights.precision import DTYPES
from tools.random_model import random_tensor

PATHS = {"exact": ("bf16", "sdpa"), "fast": ("fp8", "int8"), "fast without FP8": ("int8", "int8")}
PROMPT_ROWS = 128  # about as long as Wan's own negative prompt
KINDS = {
    "attention": ("attention", "attend"),
    "quantising for attention": ("measure", "summarise", "keys", "values", "queries"),
    "matmul": ("gemm", "nvjet", "cutlass"),
}


def inputs() -> tuple[Tensor, Tensor, Tensor]:
    latents, text = torch.randn(1, 16, 21, 60, 104, device="cuda"), torch.randn(1, PROMPT_ROWS, 4096, device="cuda")
    return latents.bfloat16(), torch.tensor([937.0], device="cuda"), text.bfloat16()


def for_peer(latents: Tensor, timestep: Tensor, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return latents, timestep, F.pad(text, (0, 0, 0, TEXT_ROWS - text.shape[1]))


def shares(work: Callable[[], object]) -> dict[str, float]:
    """The share of GPU time that each of `KINDS` takes. Kernels are sorted into kinds by their names."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        kind = next((kind for kind, words in KINDS.items() if any(word in event.key for word in words)), "rest")
        times[kind] += event.device_time_total
    return {kind: taken / times.total() for kind, taken in times.items()}


def random_peer(size: str) -> Any:
    """A diffusers transformer with random weights, in the dtypes that `from_pretrained` gives for bf16."""
    peer = empty_transformer(size)
    tensors = {}
    for name, tensor in peer.state_dict().items():
        dtype = torch.float32 if set(name.split(".")) & set(peer._keep_in_fp32_modules) else torch.bfloat16
        tensors[name] = random_tensor(name, tensor.shape, dtype, "cuda")
    peer.load_state_dict(tensors, assign=True)
    return peer.cuda().eval().requires_grad_(False)


def ours(peer: Any, precision: str) -> WanTransformer:
    weights = with_official_names(peer.state_dict())
    config = TransformerConfig.from_shapes({name: tensor.shape for name, tensor in weights.items()})
    convert = partial(convert_block, linears=DTYPES[precision], compute=torch.bfloat16, device=peer.device)
    blocks = [build_block(convert(within(weights, name)), config.heads) for name in config.block_names()]
    return WanTransformer(config, weights, blocks, torch.bfloat16)


def one_pass(model: WanTransformer, attention: str, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
    run = Execution(load_kernels(fused=True), Attention(attention))
    return model.predict(latents, model.embed_time(timestep[None]), model.embed_text(text), run)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    for size in parser.parse_args().sizes:
        peer, call = random_peer(size), inputs()
        peer_seconds, expected = timed(partial(peer, *for_peer(*call)), 2)
        report(f"{size} pass, diffusers", card=torch.cuda.get_device_name(), seconds=peer_seconds)
        for path, (precision, attention) in PATHS.items():
            work = partial(one_pass, ours(peer, precision), attention, *call)
            taken, velocity = timed(work, 2)
            difference = relative_error(velocity, expected.sample)
            report(f"{size} pass, {path}", seconds=taken, speedup=peer_seconds / taken, difference=difference)
            if path == "fast":
                report(f"{size} pass, {path}, shares", **shares(work))
            del work
        if fastest_peer.is_installed():
            with fastest_peer.sped_up(peer):
                taken, output = timed(partial(peer, *for_peer(*call)), 2)
            difference = relative_error(output.sample, expected.sample)
            report(f"{size} pass, fastest peer", seconds=taken, speedup=peer_seconds / taken, difference=difference)


if __name__ == "__main__":
    main()
