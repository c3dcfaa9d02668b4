"""The RTX cards' kernels, beside SageAttention's for RTX 30: DISABLE_MMA_V3=1 python -m benchmarks.rtx

That variable makes a Hopper card run the RTX cards' matrix instructions. On an RTX card, leave it out.
Hopper's tensor cores are far faster relative to its other units, so its times show overhead, not a GeForce's speed.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.forward import inputs, one_pass
from benchmarks.kernels import attention_inputs, exact
from benchmarks.timing import relative_error, report, seconds
from models.wan.block import build_block
from models.wan.config import TransformerConfig
from models.wan.transformer import WanTransformer
from shared.kernels.int8_attention import launch
from shared.kernels.int8_attention.scheme import Variant, variant_for
from shared.kernels.plain import Encoding
from shared.kernels.rotation import UNROTATED, group_for
from shared.kernels.select import load_kernels
from shared.kernels.target import attention_shapes, target_capability
from shared.weights import conversion
from tools.random_model import random_tensor

WAN_14B = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=40)
TOKENS = 32760
SAGE = "SageAttention for RTX 30"
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def in_turns(works: Mapping[str, Callable[[], object]], rounds: int, repeats: int) -> dict[str, float]:
    """The median seconds of each function. Their runs are interleaved, because a GPU slows down as it heats."""
    times = [{name: seconds(work, repeats) for name, work in works.items()} for _ in range(rounds)]
    return {name: median(each[name] for each in times) for name in works}


def ours(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return launch.attend(q, launch.prepare(k, v, variant), q.shape[-1] ** -0.5)[0]


def attention_kernels() -> dict[str, Attend]:
    capability = target_capability(torch.cuda.get_device_capability())
    kernels: dict[str, Attend] = {
        f"int8, {shape.queries} x {shape.keys}": partial(ours, variant_for(capability, shape))
        for shape in attention_shapes(capability)
    }
    if not kernels:
        raise SystemExit("This card has kernels of its own. On Hopper, set DISABLE_MMA_V3=1.")
    if find_spec("sageattention"):
        kernels[SAGE] = partial(import_module("sageattention").sageattn_qk_int8_pv_fp16_triton, tensor_layout="NHD")
    return kernels


def compare_attention() -> None:
    kernels = attention_kernels()
    q, k, v = torch.randn(3, 1, TOKENS, 40, 128, device="cuda", dtype=torch.bfloat16)
    times = in_turns({name: partial(attend, q, k, v) for name, attend in kernels.items()}, rounds=3, repeats=5)
    for name, taken in times.items():
        report(f"RTX attention, {name}", ms=taken * 1e3, speedup=times[SAGE] / taken if SAGE in times else None)
    for case, q, k, v in attention_inputs():
        expected = exact(q, k, v)
        errors = {name: relative_error(attend(q, k, v), expected) for name, attend in kernels.items()}
        report(f"RTX attention error, {case}", **errors)


def compare_linear_errors() -> None:
    kernels = load_kernels(fused=True)
    x, weight = torch.randn(2, 5120, 5120, device="cuda", dtype=torch.bfloat16)
    x[:, [5, 700, 2100, 4000]] *= 30
    errors = {}
    for name, group in {"plain": UNROTATED, "rotated": group_for(5120)}.items():
        rows, matrix = (kernels.quantise(side, Encoding(torch.int8, group)) for side in (x, weight))
        out = kernels.scaled_matmul(rows, matrix, None, torch.empty_like(x))
        errors[name] = relative_error(out, x.double() @ weight.double().T)
    report("int8 linear error, four inputs 30 times too large", **errors)


def random_int8_model() -> WanTransformer:
    def random(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        return {name: random_tensor(name, shape, torch.bfloat16, "cuda").cuda() for name, shape in shapes.items()}

    convert = partial(conversion.convert_block, linears=torch.int8, compute=torch.bfloat16, device=torch.device("cuda"))
    weights = (convert(random(WAN_14B.block_shapes(name))) for name in WAN_14B.block_names())
    blocks = [build_block(block, WAN_14B.heads) for block in weights]
    return WanTransformer(WAN_14B, random(WAN_14B.stem_shapes()), blocks, torch.bfloat16)


def compare_passes() -> None:
    models, call = {"rotated": random_int8_model()}, inputs()
    with patch.object(conversion, "group_for", lambda width: UNROTATED):
        models["plain"] = random_int8_model()
    times = in_turns({name: partial(one_pass, model, "int8", *call) for name, model in models.items()}, 2, 1)
    groups = {name: next(iter(model.blocks)).ffn.up.takes.rotation for name, model in models.items()}
    report("14b pass on the RTX path", groups=groups, **times, rotating_adds=times["rotated"] / times["plain"] - 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    compare_attention()
    compare_linear_errors()
    compare_passes()
