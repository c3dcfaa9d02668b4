"""Hands each call to the chosen backend or, if that cannot honour it, to one that can."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from shared.attention.backend import Backend, Options
from shared.attention.modes import MODULES


@cache
def load_backend(mode: str, device: torch.device) -> Backend:
    backend: Backend = import_module(MODULES[mode]).load(device)
    return backend


@dataclass
class Attention:
    """A model's way to attend: K and V are prepared once, then queries come in chunks."""

    mode: str = "sdpa"
    on_fallback: Callable[[str], None] | None = None
    ran: set[str] = field(default_factory=set)

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        backend, width = load_backend(self.mode, k.device), k.shape[-1]
        if backend.max_width and width > backend.max_width:
            if self.on_fallback:
                self.on_fallback(f'Attention "{self.mode}" cannot take heads of width {width}, so "sdpa" ran.')
            backend = load_backend("sdpa", k.device)
        self.ran.add(backend.name)
        attend = backend.prepare(k, v, Options(scale=width**-0.5))
        return lambda q, offset: attend(q, offset)[0]

    def graph_safe(self, device: torch.device) -> bool:
        return load_backend(self.mode, device).graph_safe
