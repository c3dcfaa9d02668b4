"""Each 8-bit path's error on the real activations of two trained models: python -m benchmarks.trained [PHOTO]

It runs on a CPU, with the kernels' PyTorch reference implementations, and downloads 360 MB.
Every layer gets the input that it has in fp32, so errors do not add up.
Each figure is a relative L2 error against fp32, as the median and the worst over the layers.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.timing import relative_error, report
from benchmarks.trained_models import Trained, language_model, sample_photo, vision_model
from shared.attention.api import pay_attention
from shared.kernels.int8_attention import twin
from shared.kernels.int8_attention.scheme import variant_for
from shared.kernels.plain import FP8, Kernels, quantise
from shared.kernels.rotation import UNROTATED, group_for

LINEAR_PATHS = "fp8", "plain int8", "rotated int8", "rotated int8 from scaled fp8"
CARDS = {"RTX": (8, 9), "Hopper": (9, 0)}
QUERY_STRIDE = 6

AttentionCall = tuple[Tensor, Tensor, Tensor, float]  # q, k, v and the scale


def through_fp8_file(weight: Tensor) -> Tensor:
    """The weight after a round trip through a scaled fp8 file, which has one scale for the whole matrix."""
    return quantise(weight.view(1, -1), FP8).float().view(weight.shape)


def linear_on(path: str, x: Tensor, weight: Tensor, kernels: Kernels) -> Tensor:
    """x @ weight.T, as one of LINEAR_PATHS computes it."""
    dtype = FP8 if path == "fp8" else torch.int8
    rotation = group_for(x.shape[1]) if path.startswith("rotated") else UNROTATED
    if path.endswith("from scaled fp8"):
        weight = through_fp8_file(weight)
    out = x.new_empty(len(x), len(weight))
    return kernels.scaled_matmul(quantise(x, dtype, rotation), quantise(weight, dtype, rotation), None, out)


def capture(trained: Trained) -> tuple[dict[str, list[float]], list[AttentionCall]]:
    """One exact pass. Returns the errors of the linears by path, and the inputs of attention with fewer queries.

    A linear's error is the mean over tokens, or the few tokens with huge activations would hide all the others.
    """
    errors, calls = defaultdict(list), []

    def judge(linear: nn.Linear, inputs: tuple[Tensor]) -> None:
        x = inputs[0][0]
        expected = F.linear(x, linear.weight)
        for path in LINEAR_PATHS:
            by_token = (linear_on(path, x, linear.weight, Kernels()) - expected).norm(dim=1) / expected.norm(dim=1)
            errors[path].append(float(by_token.mean()))

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
        calls.append((q[:, ::QUERY_STRIDE].contiguous(), k, v, scale))
        out: Tensor = pay_attention(q, k, v, scale=scale, causal=causal)
        return out

    hooks = [linear.register_forward_pre_hook(judge) for linear in trained.linears()]
    trained.run(attend)
    for hook in hooks:
        hook.remove()
    return errors, calls


def attention_error(call: AttentionCall, capability: tuple[int, int]) -> float:
    """The error of 8-bit attention on one captured call. The call runs without a mask, as in a video model."""
    q, k, v, scale = call
    out, _ = twin.attend(q, twin.prepare(k, v, variant_for(capability)), scale)
    return relative_error(out, pay_attention(q, k, v, scale=scale))


def report_layers(what: str, model: str, errors: list[float]) -> None:
    report(what, model=model, layers=len(errors), median=median(errors), worst=max(errors))


@torch.no_grad()
def main(photo: str | None = None) -> None:
    for trained in (vision_model(Path(photo) if photo else sample_photo()), language_model()):
        linear_errors, calls = capture(trained)
        for path, errors in linear_errors.items():
            report_layers(f"linears: {path}", trained.name, errors)
        for card, capability in CARDS.items():
            report_layers(f"attention: {card}", trained.name, [attention_error(call, capability) for call in calls])


if __name__ == "__main__":
    main(*sys.argv[1:])
