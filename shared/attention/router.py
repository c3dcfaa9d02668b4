"""Routes each call to the chosen backend, or falls back to `sdpa` if that backend does not support the call."""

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
    """The attention that a model calls: K and V are prepared once, then queries come in chunks."""

    mode: str = "sdpa"
    on_fallback: Callable[[str], None] | None = None  # is told each reason for a fallback, once
    ran: set[str] = field(default_factory=set)  # the names of the backends that have run
    shape: AttentionShape | None = None  # the launch configuration of `int8`; None for the default
    _reported: set[str] = field(default_factory=set, init=False, repr=False)

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        """Prepares K and V for attention without options. The result takes a chunk of queries and its offset."""
        attend = self.route(k, v, Options(k.shape[3] ** -0.5))

        def output(q: Tensor, offset: int) -> Tensor:
            return attend(q, offset)[0]

        return Fusing(output, attend.raw) if isinstance(attend, Fusing) else output

    def graph_safe(self, device: torch.device) -> bool:
        return self.chosen(device).graph_safe

    def chosen(self, device: torch.device) -> Backend:
        return load_backend(self.mode, device, self.shape)

    def route(self, k: Tensor, v: Tensor, options: Options, group: int = 1) -> Attend:
        """Picks the backend, adapts K and V to it, and prepares them. `group` query heads share each key head."""
        backend = self.chosen(k.device)
        if unsupported := backend.cannot_take(k, options):
            self._report_fallback(f'Attention "{backend.name}" cannot take {unsupported}, so "sdpa" ran.')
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

    def _report_fallback(self, reason: str) -> None:
        if self.on_fallback and reason not in self._reported:
            self._reported.add(reason)
            self.on_fallback(reason)
