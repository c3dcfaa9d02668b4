"""Hands each call to the chosen backend or, if that cannot honour it, to one that can."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shared.attention.backend import Attend, Backend, Fusing, Options
from shared.attention.masks import seen_keys, without_unseen
from shared.attention.registry import load_backend
from shared.kernels.target import AttentionShape


@dataclass
class Attention:
    """A model's way to attend: K and V are prepared once, then queries come in chunks."""

    mode: str = "sdpa"
    on_fallback: Callable[[str], None] | None = None
    ran: set[str] = field(default_factory=set)
    shape: AttentionShape | None = None  # how `int8` is launched, if not in its default shape
    _told: set[str] = field(default_factory=set, init=False, repr=False)

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        attend = self.route(k, v, Options(k.shape[3] ** -0.5))

        def output(q: Tensor, offset: int) -> Tensor:
            return attend(q, offset)[0]

        return Fusing(output, attend.raw) if isinstance(attend, Fusing) else output

    def graph_safe(self, device: torch.device) -> bool:
        return self.chosen(device).graph_safe

    def chosen(self, device: torch.device) -> Backend:
        return load_backend(self.mode, device, self.shape)

    def route(self, k: Tensor, v: Tensor, options: Options, group: int = 1) -> Attend:
        """`group` query heads share each head of K and V."""
        backend = self.chosen(k.device)
        if obstacle := backend.cannot_take(k, options):
            self._tell(f'Attention "{backend.name}" cannot take {obstacle}, so "sdpa" ran.')
            backend = load_backend("sdpa", k.device)
        self.ran.add(backend.name)
        if options.mask is not None:
            seen = seen_keys(options.mask, k.shape[2])
            if "seen" in backend.features:
                options = options._replace(seen=seen)
            else:
                k, v = without_unseen(k, seen), without_unseen(v, seen)
        if group > 1 and "gqa" not in backend.features:
            k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        return backend.prepare(k, v, options)

    def _tell(self, reason: str) -> None:
        if self.on_fallback and reason not in self._told:
            self._told.add(reason)
            self.on_fallback(reason)
