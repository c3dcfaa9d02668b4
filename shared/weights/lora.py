"""Turns LoRA files into tensors that join or replace a model's own. The model's tensors are never changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.kernels.plain import quantise
from shared.weights.conversion import encoding_of
from shared.weights.linear import Weights
from shared.weights.lora_keys import LOHA, LOKR, RANK_MULTIPLE, Change
from shared.weights.mapping import map_as_stored
from shared.weights.precision import Precision
from shared.weights.stored import moved


@dataclass(frozen=True)
class LoraWeights:
    """One mapped LoRA file, with the strength at which it is applied."""

    tensors: Weights
    changes: Mapping[str, Change]  # by the name of the model's tensor
    strength: float

    @classmethod
    def open(cls, path: Path, changes: Mapping[str, Change], strength: float) -> "LoraWeights":
        return cls(map_as_stored(path), changes, strength)

    def delta(self, name: str, device: torch.device) -> Tensor:
        """The full-size difference that the LoRA adds to a tensor, times its strength."""
        return self._read(name, "diff", device) * self.strength

    def factors(self, name: str, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs (up, down) whose products sum to the change of a matrix, but for `branches`. With the strength."""
        change = self.changes[name]
        if "down" in change.keys:
            up, down = (self._read(name, role, device).flatten(1) for role in ("up", "down"))
            yield up * self._scale(change, len(down)), down
        if "diff" in change.keys:
            # A full difference is a product too, of itself and an identity matrix the size of its shorter side.
            delta = self.delta(name, device).flatten(1)
            identity = torch.eye(min(delta.shape), device=device)
            yield (identity, delta) if len(identity) == len(delta) else (delta, identity)

    def branches(self, name: str, device: torch.device) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The kind and the factors of a matrix's LoKr or LoHa, as `lycoris.py` takes them. With the strength."""
        change = self.changes[name]
        found = {role: self._read(name, role, device).flatten(1) for role in change.keys.keys() & (LOKR | LOHA)}
        if found.keys() & LOKR:
            # The rank is that of a decomposed factor. With none, trainers other than PEFT ignore alpha.
            decomposed = found.get("lokr_w2_b", found.get("lokr_w1_b"))
            scale = self._scale(change, change.rank if decomposed is None else len(decomposed))
            outer = found["lokr_w1"] if "lokr_w1" in found else found["lokr_w1_a"] @ found["lokr_w1_b"]
            if "lokr_w2" in found:
                inner = {"inner": found["lokr_w2"]}
            else:
                inner = {"inner": found["lokr_w2_a"], "inner_down": found["lokr_w2_b"]}
            yield "lokr", {"outer": outer * scale, **inner}
        if found.keys() & LOHA:
            up1, down1, up2, down2 = (found[role] for role in sorted(LOHA))
            yield "loha", {"up1": up1, "down1": down1 * self._scale(change, len(down1)), "up2": up2, "down2": down2}

    def _scale(self, change: Change, rank: float | None) -> float:
        """The strength times alpha / rank, or the strength alone if either is unknown."""
        alpha = float(self.tensors[change.keys["alpha"]]) if "alpha" in change.keys else change.alpha
        if alpha is None or not rank:
            return self.strength
        return float(self.strength * (alpha / rank**change.rank_power))

    def _read(self, name: str, role: str, device: torch.device) -> Tensor:
        return moved(self.tensors[self.changes[name].keys[role]], device).float()


def overlay(
    loras: Sequence[LoraWeights], prefix: str, base: Weights, precision: Precision, device: torch.device
) -> dict[str, Tensor]:
    """The tensors that apply the LoRAs to `base`, which is the part of the model under `prefix`.

    All LoRAs of a matrix are concatenated into one low-rank branch, and each LoKr or LoHa is a branch of its own.
    Biases, norms and tables get new values.
    """

    def is_matrix(name: str) -> bool:
        return name.endswith("weight") and name in base and base[name].ndim > 1

    tensors = {}
    for name, stored in base.items():
        changing = [lora for lora in loras if prefix + name in lora.changes]
        if not changing:
            continue
        module = name.rpartition(".")[0]
        if is_matrix(name):
            branches = [branch for lora in changing for branch in lora.branches(prefix + name, device)]
            for number, (kind, factors) in enumerate(branches):
                for part, factor in factors.items():
                    # A copy, as a factor that needed no conversion still lies in the file's read-only mapping.
                    tensors[f"{module}.{kind}.{number}.{part}"] = factor.to(precision.compute, copy=True).contiguous()
            pairs = [pair for lora in changing for pair in lora.factors(prefix + name, device)]
            if not pairs:
                continue
            up = torch.cat([up for up, _ in pairs], 1)
            down = torch.cat([down for _, down in pairs])
            padding = -len(down) % RANK_MULTIPLE
            tensors[f"{module}.lora_up"] = F.pad(up, (0, padding)).to(precision.compute)
            encoding = encoding_of(base, name, precision.linears)  # the branch takes the linear's own input
            tensors[f"{module}.lora_down"], scale, _ = quantise(F.pad(down, (0, 0, 0, padding)), *encoding)
            if scale is not None:
                tensors[f"{module}.lora_scale"] = scale
        else:
            deltas = (lora.delta(prefix + name, device).view(stored.shape) for lora in changing)
            value = moved(stored, device).float() + sum(deltas)
            tensors[name] = value.to(precision.compute if is_matrix(f"{module}.weight") else torch.float32)
    return tensors
