"""The trials of a block's other kernels, each against its PyTorch twin."""

import torch
from torch import Tensor

from shared.kernels.plain import FP8, Context, Encoding, Kernels, quantise
from shared.kernels.select import load_kernels
from shared.trial.judging import checked_error
from shared.trial.verdicts import FP8_MATMUL, FUSED, Verdict

ROWS, WIDTH = 131, 1536
LIMIT, FP8_LIMIT = 0.02, 0.06


def try_kernels(subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    def results(kernels: Kernels) -> dict[str, Tensor]:
        torch.manual_seed(0)
        x = torch.randn(ROWS, WIDTH, device=device)
        x[1], x[2] = 0, x[2] * 1e3
        if subject == FUSED:
            return _row_operations(kernels, x, dtype)
        return _linear(kernels, x, dtype, FP8 if subject == FP8_MATMUL else torch.int8)

    ours, twins = results(load_kernels(fused=True)), results(Kernels())
    errors = []
    for case, twin in twins.items():
        peaks = twin.float().abs().amax(1, keepdim=True).clamp(min=1)  # or one large row would hide the others
        errors.append(checked_error(ours[case] / peaks, twin / peaks, LIMIT, case))
    if subject == FP8_MATMUL:
        _try_fp8_from_attention(device, dtype)
    return Verdict(error=max(errors))


def _try_fp8_from_attention(device: torch.device, dtype: torch.dtype) -> None:
    """Its scale is not the twin's, so it is held against the unrounded result."""
    q, gain = torch.randn(ROWS, WIDTH, device=device).to(dtype), torch.ones(WIDTH, device=device)
    k, v = torch.randn(2, 41, WIDTH // 128, 128, device=device).to(dtype)
    text = [Context(k, v, repeats=9)]
    rounded = load_kernels(fused=True).attend_contexts(q, gain, text, Encoding(FP8)).float()
    checked_error(
        rounded, Kernels().attend_contexts(q, gain, text, Encoding(dtype)).float(), FP8_LIMIT, "attention to text"
    )


def _row_operations(kernels: Kernels, x: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    weight, bias, gate = torch.randn(3, 1, WIDTH, device=x.device)
    branch, angles, residual = torch.randn_like(x).to(dtype), torch.randn(ROWS, 64, device=x.device), x.clone()
    rope = torch.stack((angles.cos(), angles.sin()), 2)
    terms = [term.view(-1, 96).to(dtype, copy=True) for term in (x, branch)]
    text = Context(branch[:41].view(41, -1, 128), branch[-41:].view(41, -1, 128), repeats=9)
    kernels.add(residual, branch, gate, None)
    return {
        "a residual": residual,
        "a layer norm": kernels.norm(x.clone(), weight, bias, None, Encoding(dtype), branch, gate).data,
        "a rotation": kernels.rms_rope(x.to(dtype, copy=True), weight[0], rope),
        "a GELU": kernels.gelu(x.to(dtype), Encoding(dtype)).data,
        "a SiLU": kernels.sum_rms_silu(terms, bias[0, :96].to(dtype), weight[0, :96].to(dtype), keep=True),
        "attention to text": kernels.attend_contexts(x.to(dtype), weight[0], [text], Encoding(dtype)).data,
    }


def _linear(kernels: Kernels, x: Tensor, dtype: torch.dtype, storage: torch.dtype) -> dict[str, Tensor]:
    weight, bias = torch.randn(256, WIDTH, device=x.device) / WIDTH**0.5, torch.randn(256, device=x.device).to(dtype)
    out = kernels.scaled_matmul(quantise(x, storage), quantise(weight, storage), bias, bias.new_empty(ROWS, 256))
    return {"rounding": kernels.quantise(x.to(dtype), Encoding(storage)).float(), "a linear layer": out}
