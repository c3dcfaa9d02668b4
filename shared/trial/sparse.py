"""Trials of a sparse attention mode: its accuracy with all blocks kept and with some skipped, and its speed."""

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

# Grids of tokens, as frames, rows and columns:
TWO_FRAMES = 2, 9, 21  # so few frames that radial keeps every block
SMALL_GRID = 5, 12, 17
VIDEO_GRID = 21, 30, 52
FEW_HEADS = 2
VIDEO_HEADS = 12
TWIN_LIMIT = 0.06  # the kernel and its PyTorch reference round the probabilities to 8 bits differently


def try_sparse(mode: str, device: torch.device, dtype: torch.dtype, wait: Wait = no_wait) -> Verdict:
    """Checks a sparse mode, and times it at the size of a video (on a card) or at a small one."""
    inputs = partial(_inputs, mode, device, dtype)

    # With every block kept, it must match dense attention.
    method = load_method(Sparsity(mode, density=1), TWO_FRAMES, device)
    qkv = inputs(TWO_FRAMES, FEW_HEADS)
    unpadded = slice(None) if method.real is None else method.real
    error = checked_error(_attend(method, qkv)[:, unpadded], reference(*qkv[:, :, unpadded]), LIMITS[8], "every block")

    # With blocks left out, it must match its PyTorch twin.
    method = load_method(Sparsity(mode), SMALL_GRID, device)
    qkv = inputs(SMALL_GRID, FEW_HEADS)
    out = _attend(method, qkv)
    method.kernels = twin
    checked_error(out, _attend(method, qkv), TWIN_LIMIT, "chosen blocks")

    grid, heads = (VIDEO_GRID, VIDEO_HEADS) if device.type == "cuda" else (SMALL_GRID, FEW_HEADS)
    method = load_method(Sparsity(mode), grid, device)
    qkv = inputs(grid, heads)
    _attend(method, qkv).sum().item()  # this size compiles kernels of its own, which must not be timed
    wait()
    milliseconds = median_milliseconds(lambda: _attend(method, qkv))
    return Verdict(error=error, milliseconds=milliseconds, backend=mode, masked="sdpa", bits=8)


def try_sparse_recorded(mode: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Checks a sparse mode in a CUDA graph."""
    method = load_method(Sparsity(mode), SMALL_GRID, device)
    qkv = _inputs(mode, device, dtype, SMALL_GRID, FEW_HEADS)
    check_recorded(lambda: {"chosen blocks": _attend(method, qkv)})
    return Verdict()


def _inputs(mode: str, device: torch.device, dtype: torch.dtype, grid: Grid, heads: int) -> Tensor:
    """Random Q, K and V, stacked."""
    return torch.randn(3, 1, slots(mode, grid), heads, WIDTH, device=device, dtype=dtype)


def _attend(method: Method, qkv: Tensor) -> Tensor:
    return method.prepare(qkv[1], qkv[2])(qkv[0], 0)
