"""Imports a mode's backend, and no other."""

from dataclasses import replace
from functools import cache
from pkgutil import resolve_name

import torch

from shared.attention.auto import candidates, fastest
from shared.attention.backend import Backend, Options
from shared.attention.modes import SPARSE, cannot_run, mode_names, modes, refusal
from shared.errors import UserError
from shared.monitor import Monitor
from shared.trial.run import measure_missing
from shared.trial.verdicts import NOT_INSTALLED, Trials


@cache
def load_backend(mode: str, device: torch.device) -> Backend:
    if mode == "auto":
        return load_backend(_fastest(device), device)
    if mode not in modes():
        raise UserError(refusal(mode) or f'Attention "{mode}" is unknown. Choose one of: {", ".join(mode_names())}.')
    if not modes()[mode].installed():
        raise UserError(cannot_run(mode, NOT_INSTALLED))
    try:
        return import_backend(mode, device)
    except Exception as error:  # a package built for another torch raises whatever it likes
        raise UserError(cannot_run(mode, describe(error))) from error


def import_backend(mode: str, device: torch.device) -> Backend:
    if mode in SPARSE:  # a model calls its Method, so what comes this way is handed on
        return replace(import_backend("int8", device), name=mode, objection=lambda k: "a call without a token grid")
    backend: Backend = resolve_name(modes()[mode].loader)(device)
    if device.type != "cuda" and modes()[mode].found():  # only a call tells whether a package runs without a card
        x = torch.ones(1, 64, 1, 64, dtype=torch.float16, device=device)
        if not backend.cannot_take(x, Options(1.0)):
            backend.prepare(x, x, Options(1.0))(x, 0)
    return backend


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _fastest(device: torch.device) -> str:
    if device.type != "cuda":
        return "sdpa"
    capability = None if torch.version.hip else torch.cuda.get_device_capability(device)
    trials = Trials(str(device), torch.cuda.get_device_name(device), capability)
    measure_missing(trials, candidates(trials, exact=False), Monitor())
    return fastest(trials, exact=False)
