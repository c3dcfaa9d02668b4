"""Compares a trial's result with its reference."""

from torch import Tensor

from shared.errors import UserError


def checked_error(actual: Tensor, expected: Tensor, limit: float, case: str) -> float:
    """The relative L2 error. Raises if that is above the limit, or not a number."""
    if actual.shape != expected.shape:
        raise UserError(f"its result on {case} has shape {list(actual.shape)}, not {list(expected.shape)}")
    error = ((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20)).item()
    if not error <= limit:
        raise UserError(f"its result on {case} is wrong (relative error {error:.2g}, limit {limit})")
    return error
