"""Loads the backend of an attention mode. Only that backend is imported, so a broken package harms no other mode."""

from dataclasses import replace
from functools import cache
from pkgutil import resolve_name

import torch

from shared.attention.auto import candidates, fastest, fastest_shape
from shared.attention.backend import Backend, Options
from shared.attention.card import capability_of, name_of
from shared.attention.modes import SPARSE, cannot_run, mode_names, modes, refusal
from shared.errors import UserError
from shared.kernels.target import AttentionShape
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.trial.run import measure_missing
from shared.trial.verdicts import NOT_INSTALLED, Trials


@cache
def load_backend(mode: str, device: torch.device, shape: AttentionShape | None = None) -> Backend:
    """The backend of a mode, or a `UserError` that says why it cannot run. Only `int8` takes a launch `shape`."""
    if mode == "auto":
        return _fastest(device)
    if mode not in modes():
        raise UserError(refusal(mode) or f'Attention "{mode}" is unknown. Choose one of: {", ".join(mode_names())}.')
    if not modes()[mode].installed():
        raise UserError(cannot_run(mode, NOT_INSTALLED))
    try:
        return import_backend(mode, device, shape)
    except Exception as error:  # a package built for another torch can raise anything
        raise UserError(cannot_run(mode, describe(error))) from error


def import_backend(mode: str, device: torch.device, shape: AttentionShape | None = None) -> Backend:
    """Imports and builds a backend, and lets its errors through."""
    if mode in SPARSE:
        # A model calls a sparse `Method` directly. A call that comes this way has no token grid, so it falls back.
        return replace(import_backend("int8", device), name=mode, objection=lambda k: "a call without a token grid")
    load = resolve_name(modes()[mode].loader)
    backend: Backend = load(device, shape) if mode == "int8" else load(device)
    if device.type != "cuda" and modes()[mode].found():
        # Only a real call shows whether a third-party package runs without a GPU.
        x = torch.ones(1, 64, 1, 64, dtype=torch.float16, device=device)
        if not backend.cannot_take(x, Options(1.0)):
            backend.prepare(x, x, Options(1.0))(x, 0)
    return backend


def describe(error: Exception) -> str:
    """An exception as one short line, for use inside a message."""
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _fastest(device: torch.device) -> Backend:
    """The backend for mode `auto`: the fastest that passes its trial on this GPU. Missing trials run now."""
    if device.type != "cuda":
        return load_backend("sdpa", device)
    trials = Trials(str(device), name_of(device), capability_of(device), read_measurements())
    measure_missing(trials, candidates(trials, exact=False), Monitor())
    trials = replace(trials, measurements=read_measurements())
    return load_backend(fastest(trials, exact=False), device, fastest_shape(trials))
