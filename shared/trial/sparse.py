"""The trial of a sparse mode: dense when it keeps everything, equal to its twin when it does not, and how fast."""

import torch
from torch import Tensor

from shared.attention.sparse.method import Method, load_method
from shared.attention.sparse.sparsity import Grid, Sparsity, slots
from shared.kernels.int8_attention import twin
from shared.trial.attention import LIMITS, WIDTH, median_milliseconds, reference
from shared.trial.judging import checked_error
from shared.trial.verdicts import Verdict

TWO_FRAMES = 2, 9, 21  # radial keeps all of them
ON_A_CARD, ELSEWHERE = ((21, 30, 52), 12), ((5, 12, 17), 2)  # the grid and heads that are timed
TWIN_LIMIT = 0.06  # each rounds its probabilities to FP8 in its own way


def try_sparse(mode: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    def inputs(grid: Grid, heads: int) -> Tensor:
        return torch.randn(3, 1, slots(mode, grid), heads, WIDTH, device=device, dtype=dtype)

    def attend(method: Method, qkv: Tensor) -> Tensor:
        return method.prepare(qkv[1], qkv[2])(qkv[0], 0)

    whole, qkv = load_method(Sparsity(mode, density=1), TWO_FRAMES, device), inputs(TWO_FRAMES, 2)
    real = slice(None) if whole.real is None else whole.real
    error = checked_error(attend(whole, qkv)[:, real], reference(*qkv[:, :, real]), LIMITS[8], "every block")
    method, qkv = load_method(Sparsity(mode), ELSEWHERE[0], device), inputs(*ELSEWHERE)
    out, method.kernels = attend(method, qkv), twin
    checked_error(out, attend(method, qkv), TWIN_LIMIT, "chosen blocks")
    grid, heads = ON_A_CARD if device.type == "cuda" else ELSEWHERE
    method, qkv = load_method(Sparsity(mode), grid, device), inputs(grid, heads)
    return Verdict(None, error, median_milliseconds(lambda: attend(method, qkv)), mode, "sdpa", bits=8)
