"""Parses the key names and the config of a LoRA file, for any model. Needs no torch."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shared.errors import UserError
from shared.files import stamp
from shared.weights.containers import Header, TensorInfo, UnreadableFile

RANK_MULTIPLE = 16  # ranks are padded to a multiple of this, as 8-bit matmuls require
LOKR = frozenset(["lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"])  # the roles of its factors
LOHA = frozenset(["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"])
_ADAPTER = r"(\.(?!weight$|bias$)\w+)?"  # PEFT may put the adapter's name in a key, usually "default"
_ROLES = {  # what a tensor is for, by the ending of its key
    "down": re.compile(rf"\.lora[._](A|down){_ADAPTER}(\.weight)?$"),
    "up": re.compile(rf"\.lora[._](B|up){_ADAPTER}(\.weight)?$"),
    "alpha": re.compile(r"\.alpha$"),
    "diff": re.compile(r"\.(diff|w_norm)$"),  # LyCORIS calls a norm's differences w_norm and b_norm
    "diff_b": re.compile(rf"\.(diff_b|b_norm|lora_B{_ADAPTER}\.bias)$"),
    "diff_m": re.compile(r"\.diff_m$"),
    **{role: re.compile(rf"\.{role}{_ADAPTER}(\.weight)?$") for role in sorted(LOKR | LOHA)},
}
_REFUSED = {  # the kinds of adapter that are not supported, by a part of their keys
    ".dora_scale": "DoRA",
    ".lora_magnitude_vector": "DoRA",
    ".magnitude": "DoRA",
    ".lora_mid": "Tucker",
    ".lokr_t": "Tucker",
    ".hada_t": "Tucker",
    ".oft_": "rotation (OFT)",
    ".a1.weight": "GLoRA",
    ".on_input": "scaling (IA3)",
    ".scale_weight": "quantised",
    ".weight_scale": "quantised",
}
_ADAPTER_KEY = re.compile(r"\.(lora[._]|lokr_|hada_|diff(_[bm])?$)")


@dataclass
class Change:
    """What an adapter does to one tensor: it adds `diff`, and a product of its factors times alpha / rank."""

    keys: dict[str, str] = field(default_factory=dict)  # by role: down, up, alpha, diff, or one of LOKR or LOHA
    alpha: float | None = None  # where a config states it; with none at all the product is not scaled
    rank_power: float = 1.0  # a rank-stabilised adapter divides by the rank's square root
    rank: float | None = None  # where a config states it; only a LoKr of two whole factors does not show its own


def config_stamps(lora: Path) -> list[object]:
    """The stamp of the file beside a LoRA that sets its scale, if there is one."""
    return [stamp(config) for config in lora.parent.glob("adapter_config.json")]


def has_adapter_keys(names: Iterable[str]) -> bool:
    """Whether any of these tensors belongs to a LoRA, a LoKr, a LoHa or a plain difference."""
    return any(map(_ADAPTER_KEY.search, names))


def split_key(path: Path, key: str, stored: TensorInfo) -> tuple[str, str | None]:
    """Splits a key into its module and its role, which is None if unknown. Refuses unsupported kinds of adapter."""
    kinds = [kind for mark, kind in _REFUSED.items() if mark in key]
    if len(stored.shape) > 1 and not stored.type.startswith(("F", "BF")):
        kinds.append("quantised")
    if kinds:
        raise UserError(
            f'lora "{path.name}" is a {kinds[0]} adapter ("{key}"), which Reelwright does not apply. '
            "Use a plain LoRA, LoKr or LoHa."
        )
    for role, pattern in _ROLES.items():
        if match := pattern.search(key):
            return key[: match.start()], role
    return key, None


class PeftConfig:
    """A LoRA's alphas and scaling rule. Diffusers stores them in the header, and PEFT in a file beside the weights."""

    def __init__(self, path: Path, header: Header) -> None:
        config_file = (path if path.is_dir() else path.parent) / "adapter_config.json"
        # In a folder of many LoRAs, that file belongs only to the one that PEFT saved.
        saved_by_peft = (
            path.is_dir()
            or path.stem.lower() == "adapter_model"
            or any(key.startswith("base_model.") for key in header.entries)
        )
        try:
            text: str | bytes | None = header.metadata.get("lora_adapter_metadata")
            if not text:
                text = config_file.read_bytes() if saved_by_peft and config_file.is_file() else "{}"
            config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
            # PEFT's LoKr and LoHa configs say "alpha".
            self._alphas = _by_module(config.get("alpha_pattern"), config.get("lora_alpha", config.get("alpha")))
            self._ranks = _by_module(config.get("rank_pattern"), config.get("r"))
        except OSError as error:
            raise UnreadableFile.of(config_file, error) from error
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise UserError(
                f'The adapter config of lora "{path.name}" cannot be read: {error}. Download the LoRA again.'
            ) from error
        self._rank_power = 0.5 if config.get("use_rslora") else 1.0

    def change(self, module: str) -> Change:
        """A `Change` with this module's alpha and scaling rule, and no keys yet."""
        alpha, rank = (
            next((value for pattern, value in values if pattern.fullmatch(module)), None)
            for values in (self._alphas, self._ranks)
        )
        return Change({}, alpha, self._rank_power, rank)


def _by_module(particular: dict[str, Any] | None, general: Any) -> list[tuple[re.Pattern[str], float]]:
    """A config's values with the modules that each is for. Those of particular modules come first."""
    values = {**(particular or {}), ".*": general}
    return [(re.compile(rf"(.*\.)?({name})"), float(value)) for name, value in values.items() if value is not None]
