"""Speed and error of the 8-bit attention and linears: python -m benchmarks.kernels

SageAttention, if installed, is called directly, without our adapter.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks.timing import relative_error, report, seconds
from shared.attention.router import Attention
from shared.kernels.plain import Encoding
from shared.kernels.rotation import UNROTATED, group_for
from shared.kernels.select import load_kernels
from shared.weights.precision import DTYPES

OUTLIERS = [5, 47, 90]


def attend(mode: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if mode == "sageattention":
        out: Tensor = import_module(mode).sageattn(q, k, v, tensor_layout="NHD")
        return out
    return Attention(mode).prepare(k, v)(q, 0)


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)


def with_outliers(x: Tensor) -> Tensor:
    x = x.clone()
    x[..., OUTLIERS] *= 30
    return x


def attention_inputs() -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    q, k, v = torch.randn(3, 1, 32760, 2, 128, device="cuda", dtype=torch.bfloat16)
    q = q[:, :2048]
    yield "normal", q, k, v
    yield "offset on K", q, k + 20 * torch.randn_like(k[:, :1]), v
    yield "outliers in K and V", q, with_outliers(k), with_outliers(v)
    yield "outliers in Q, K and V", with_outliers(q), with_outliers(k), with_outliers(v)


def main() -> None:
    modes = ["sdpa", "int8", *filter(find_spec, ["sageattention"])]
    torch.manual_seed(0)
    for tokens in (32760, 75600):
        q, k, v = torch.randn(3, 1, tokens, 40, 128, device="cuda", dtype=torch.bfloat16)
        times = {mode: seconds(partial(attend, mode, q, k, v), 7) for mode in modes}
        for mode, taken in times.items():
            rate = 4 * 40 * 128 * tokens**2 / taken / 1e12
            report(f"{mode}, {tokens} tokens", ms=taken * 1e3, tflops=rate, speedup=times["sdpa"] / taken)
    for name, q, k, v in attention_inputs():
        errors = {mode: relative_error(attend(mode, q, k, v), exact(q, k, v)) for mode in modes}
        report(f"attention error, {name}", **errors)
    kernels = load_kernels(fused=True)
    normal, weight = torch.randn(2, 5120, 5120, device="cuda", dtype=torch.bfloat16)
    for name, x in {"normal": normal, "outliers": with_outliers(normal)}.items():
        errors = {}
        for precision, group in (("fp8", UNROTATED), ("int8", group_for(5120))):
            rows, matrix = (kernels.quantise(tensor, Encoding(DTYPES[precision], group)) for tensor in (x, weight))
            out = kernels.scaled_matmul(rows, matrix, None, torch.empty_like(x))
            errors[precision] = relative_error(out, x.double() @ weight.double().T)
        report(f"linear error, {name}", **errors)


if __name__ == "__main__":
    main()
