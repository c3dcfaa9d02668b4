"""The trial of a sparse mode: dense when it keeps everything, equal to its twin when it does not, and how fast."""

from functools import partial

import torch
from torch import Tensor

from shared.attention.sparse.method import Method, load_method
from shared.attention.sparse.sparsity import Grid, Sparsity, slots
from shared.kernels.int8_attention import twin
from shared.measurements import Verdict
from shared.trial.attention import LIMITS, WIDTH, reference
from shared.trial.judging import checked_error
from shared.trial.recording import check_recorded
from shared.trial.timing import Wait, median_milliseconds, no_wait

TWO_FRAMES = 2, 9, 21  # radial keeps all of them
ON_A_CARD, ELSEWHERE = ((21, 30, 52), 12), ((5, 12, 17), 2)  # the grid and heads that are timed
TWIN_LIMIT = 0.06  # each rounds its probabilities to 8 bits in its own way


def try_sparse(mode: str, device: torch.device, dtype: torch.dtype, wait: Wait = no_wait) -> Verdict:
    inputs = partial(_inputs, mode, device, dtype)
    whole, qkv = load_method(Sparsity(mode, density=1), TWO_FRAMES, device), inputs(TWO_FRAMES, 2)
    real = slice(None) if whole.real is None else whole.real
    error = checked_error(_attend(whole, qkv)[:, real], reference(*qkv[:, :, real]), LIMITS[8], "every block")
    method, qkv = load_method(Sparsity(mode), ELSEWHERE[0], device), inputs(*ELSEWHERE)
    out, method.kernels = _attend(method, qkv), twin
    checked_error(out, _attend(method, qkv), TWIN_LIMIT, "chosen blocks")
    grid, heads = ON_A_CARD if device.type == "cuda" else ELSEWHERE
    method, qkv = load_method(Sparsity(mode), grid, device), inputs(grid, heads)
    _attend(method, qkv).sum().item()  # this size has builds of its own, whose compiling must not be timed
    wait()
    return Verdict(None, error, median_milliseconds(lambda: _attend(method, qkv)), mode, "sdpa", bits=8)


def try_sparse_recorded(mode: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    method, qkv = load_method(Sparsity(mode), ELSEWHERE[0], device), _inputs(mode, device, dtype, *ELSEWHERE)
    check_recorded(lambda: {"chosen blocks": _attend(method, qkv)})
    return Verdict()


def _inputs(mode: str, device: torch.device, dtype: torch.dtype, grid: Grid, heads: int) -> Tensor:
    return torch.randn(3, 1, slots(mode, grid), heads, WIDTH, device=device, dtype=dtype)


def _attend(method: Method, qkv: Tensor) -> Tensor:
    return method.prepare(qkv[1], qkv[2])(qkv[0], 0)
