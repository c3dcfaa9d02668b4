"""Imports a mode's backend, and no other."""

from dataclasses import replace
from functools import cache
from pkgutil import resolve_name

import torch

from shared.attention.auto import candidates, fastest, fastest_shape
from shared.attention.backend import Backend, Options
from shared.attention.card import capability_of
from shared.attention.modes import SPARSE, cannot_run, mode_names, modes, refusal
from shared.errors import UserError
from shared.kernels.target import AttentionShape
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.trial.run import measure_missing
from shared.trial.verdicts import NOT_INSTALLED, Trials


@cache
def load_backend(mode: str, device: torch.device, shape: AttentionShape | None = None) -> Backend:
    """`shape` is the launch shape of `int8`. Other modes have none."""
    if mode == "auto":
        return _fastest(device)
    if mode not in modes():
        raise UserError(refusal(mode) or f'Attention "{mode}" is unknown. Choose one of: {", ".join(mode_names())}.')
    if not modes()[mode].installed():
        raise UserError(cannot_run(mode, NOT_INSTALLED))
    try:
        return import_backend(mode, device, shape)
    except Exception as error:  # a package built for another torch raises whatever it likes
        raise UserError(cannot_run(mode, describe(error))) from error


def import_backend(mode: str, device: torch.device, shape: AttentionShape | None = None) -> Backend:
    if mode in SPARSE:  # a model calls its Method, so what comes this way is handed on
        return replace(import_backend("int8", device), name=mode, objection=lambda k: "a call without a token grid")
    load = resolve_name(modes()[mode].loader)
    backend: Backend = load(device, shape) if mode == "int8" else load(device)
    if device.type != "cuda" and modes()[mode].found():  # only a call tells whether a package runs without a card
        x = torch.ones(1, 64, 1, 64, dtype=torch.float16, device=device)
        if not backend.cannot_take(x, Options(1.0)):
            backend.prepare(x, x, Options(1.0))(x, 0)
    return backend


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _fastest(device: torch.device) -> Backend:
    if device.type != "cuda":
        return load_backend("sdpa", device)
    trials = Trials(str(device), torch.cuda.get_device_name(device), capability_of(device), read_measurements())
    measure_missing(trials, candidates(trials, exact=False), Monitor())
    trials = replace(trials, measurements=read_measurements())
    return load_backend(fastest(trials, exact=False), device, fastest_shape(trials))
