"""Trials of the fused kernels and the 8-bit matmuls: against their PyTorch references, and in a CUDA graph."""

import torch
from torch import Tensor

from shared.kernels.plain import EPSILON, FP8, Context, Encoding, Kernels, LowRank, quantise
from shared.kernels.rotation import group_for
from shared.kernels.select import load_kernels
from shared.measurements import Verdict
from shared.trial.judging import checked_error
from shared.trial.packed import packed_matrices
from shared.trial.recording import check_recorded
from shared.trial.verdicts import FP8_MATMUL, FUSED

ROWS = 259  # some faults of FP8 matmuls show only from 256 rows on
WIDTH = 1536
OUTPUTS = 256  # of the linear
RANK = 64  # of the LoRA
LIMIT = 0.02  # the largest relative error that passes
ROUNDING_LIMIT = 0.06  # for a result in 8 bits, against the unrounded one


def try_kernels(subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Checks the fused kernels, or one of the 8-bit matmuls, against the PyTorch twins."""
    kernels = load_kernels(fused=True)
    inputs = _Inputs(device, dtype)
    if subject == FUSED:
        return Verdict(error=_compare(inputs.fused_operations(kernels), inputs.fused_operations(Kernels()), LIMIT))
    encoding = _encoding(subject)
    error = _compare(inputs.linear(kernels, encoding), inputs.linear(Kernels(), encoding), LIMIT)
    # A kernel may round at another point than its twin does, or with another scale.
    _compare(inputs.linear_inputs(kernels, encoding), inputs.linear_inputs(Kernels(), Encoding(dtype)), ROUNDING_LIMIT)
    return Verdict(error=error)


def try_kernels_recorded(subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Checks the same kernels in a CUDA graph."""
    kernels = load_kernels(fused=True)
    inputs = _Inputs(device, dtype)
    if subject == FUSED:
        check_recorded(lambda: inputs.fused_operations(kernels))
    else:
        encoding = _encoding(subject)
        check_recorded(lambda: inputs.linear(kernels, encoding) | inputs.linear_inputs(kernels, encoding))
    return Verdict()


def _encoding(subject: str) -> Encoding:
    return Encoding(FP8) if subject == FP8_MATMUL else Encoding(torch.int8, group_for(WIDTH))


def _compare(ours: dict[str, Tensor], twins: dict[str, Tensor], limit: float) -> float:
    """The worst error of any case. Raises if one is above the limit."""
    errors = []
    for case, twin in twins.items():
        peaks = twin.float().abs().amax(1, keepdim=True).clamp(min=1)  # or one large row would hide the others
        errors.append(checked_error(ours[case] / peaks, twin / peaks, limit, case))
    return max(errors)


class _Inputs:
    """Random inputs, with methods that run the kernels on them and return the outputs by case.

    The methods draw no random numbers and change no input, so a CUDA graph can replay them.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.x = torch.randn(ROWS, WIDTH, device=device)
        self.x[1] = 0
        self.x[2] *= 1e3
        self.weight, self.bias, self.gate = torch.randn(3, 1, WIDTH, device=device)
        self.branch = torch.randn_like(self.x).to(dtype)
        angles = torch.randn(ROWS, 64, device=device)
        self.rope = torch.stack((angles.cos(), angles.sin()), 2)
        self.head_rope = self.rope[:, :48].contiguous()
        self.text = Context(self.branch[:41].view(41, -1, 128), self.branch[-41:].view(41, -1, 128), repeats=9)
        self.matrix = torch.randn(OUTPUTS, WIDTH, device=device) / WIDTH**0.5
        self.narrow = torch.randn(ROWS, RANK, device=device, dtype=dtype) / RANK**0.5
        self.up = torch.randn(WIDTH, RANK, device=device, dtype=dtype)
        self.packed = packed_matrices(device)

    def fused_operations(self, kernels: Kernels) -> dict[str, Tensor]:
        """The result of each kernel that needs no 8-bit matmul."""
        x = self.x
        dtype = self.dtype
        weight = self.weight[0]
        residual = x.clone()
        with_lora = x.to(dtype, copy=True)
        kernels.add(residual, self.branch, self.gate, None)
        kernels.add_low_rank(with_lora, self.narrow, self.up)
        terms = [term.view(-1, 96).to(dtype, copy=True) for term in (x, self.branch)]
        frames = self.branch.view(7, 37, -1, 128)
        return {
            "a residual": residual,
            "a LoRA": with_lora,
            "a rotary embedding": kernels.rms_rope(x.to(dtype, copy=True), weight, self.rope),
            "a norm of each head": kernels.head_rms_rope(x.to(dtype, copy=True), weight[:128], self.head_rope, EPSILON),
            "a SiLU of each head": kernels.silu_heads(frames, True, frames[0, :5], frames[..., 0].contiguous()),
            "a SiLU": kernels.sum_rms_silu(terms, self.bias[0, :96].to(dtype), weight[:96].to(dtype), keep=True),
            **self.linear_inputs(kernels, Encoding(dtype)),
            **{f"weights in {name}": kernels.unpack(matrix, dtype).float() for name, matrix in self.packed.items()},
        }

    def linear_inputs(self, kernels: Kernels, encoding: Encoding) -> dict[str, Tensor]:
        """The dequantised output of each kernel that feeds a linear. A wrong rotation shows here."""
        x = self.x.to(self.dtype)
        rows = {
            "a layer norm": kernels.norm(
                self.x.clone(), self.weight, self.bias, None, encoding, self.branch, self.gate
            ),
            "an RMS norm": kernels.norm(self.x, self.weight, self.bias, None, encoding, rms_epsilon=EPSILON),
            "a SwiGLU": kernels.swiglu(x, self.branch, encoding),
            "a gated norm": kernels.gated_head_rms(x, self.weight[0, :128], self.branch, encoding),
            "a GELU": kernels.gelu(x, encoding),
            "attention to text": kernels.attend_contexts(x, self.weight[0], [self.text], encoding),
        }
        return {case: result.float() for case, result in rows.items()}

    def linear(self, kernels: Kernels, encoding: Encoding) -> dict[str, Tensor]:
        """The results of quantising an input, and of an 8-bit linear with a LoRA."""
        x = quantise(self.x, *encoding)
        weight = quantise(self.matrix, *encoding)
        bias = self.bias[0, :OUTPUTS].to(self.dtype)
        lora = LowRank(self.narrow, self.up[:OUTPUTS])
        return {
            "rounding": kernels.quantise(self.x.to(self.dtype), encoding).float(),
            "a linear layer": kernels.scaled_matmul(x, weight, bias, bias.new_empty(ROWS, OUTPUTS), lora),
        }
