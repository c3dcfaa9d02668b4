"""Parses the key names and the config of a LoRA file, for any model. Needs no torch."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from shared.errors import UserError
from shared.weights.containers import Header, TensorInfo, UnreadableFile

RANK_MULTIPLE = 16  # ranks are padded to a multiple of this, as 8-bit matmuls require
_ADAPTER = r"(\.(?!weight$|bias$)\w+)?"  # PEFT may put the adapter's name in a key, usually "default"
_ROLES = {  # what a tensor is for, by the ending of its key
    "down": re.compile(rf"\.lora[._](A|down){_ADAPTER}(\.weight)?$"),
    "up": re.compile(rf"\.lora[._](B|up){_ADAPTER}(\.weight)?$"),
    "alpha": re.compile(r"\.alpha$"),
    "diff": re.compile(r"\.diff$"),
    "diff_b": re.compile(rf"\.(diff_b|lora_B{_ADAPTER}\.bias)$"),
    "diff_m": re.compile(r"\.diff_m$"),
}
_REFUSED = {  # the kinds of adapter that are not supported, by a part of their keys
    ".dora_scale": "DoRA",
    ".lora_magnitude_vector": "DoRA",
    ".lokr_": "LoKr",
    ".hada_": "LoHa",
    ".lora_mid": "Tucker",
    ".scale_weight": "quantised",
    ".weight_scale": "quantised",
}


@dataclass
class Change:
    """What a LoRA does to one tensor: it adds `diff`, and `up @ down` times alpha / rank ** `rank_power`."""

    keys: dict[str, str] = field(default_factory=dict)  # by role: down, up, alpha, diff
    alpha: float | None = None  # where a config states it; with none at all the factor is 1
    rank_power: float = 1.0


def split_key(path: Path, key: str, stored: TensorInfo) -> tuple[str, str | None]:
    """Splits a key into its module and its role, which is None if unknown. Refuses unsupported kinds of adapter."""
    kinds = [kind for mark, kind in _REFUSED.items() if mark in key]
    if len(stored.shape) > 1 and not stored.type.startswith(("F", "BF")):
        kinds.append("quantised")
    if kinds:
        raise UserError(
            f'lora "{path.name}" is a {kinds[0]} adapter ("{key}"), which Reelwright does not apply. Use a plain LoRA.'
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
            # The alphas of particular modules come first, and the one for all others last.
            alphas = {**(config.get("alpha_pattern") or {}), ".*": config.get("lora_alpha")}
            self._alphas = [
                (re.compile(rf"(.*\.)?({name})"), float(alpha)) for name, alpha in alphas.items() if alpha is not None
            ]
        except OSError as error:
            raise UnreadableFile.of(config_file, error) from error
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise UserError(
                f'The adapter config of lora "{path.name}" cannot be read: {error}. Download the LoRA again.'
            ) from error
        self._rank_power = 0.5 if config.get("use_rslora") else 1.0

    def change(self, module: str) -> Change:
        """A `Change` with this module's alpha and scaling rule, and no keys yet."""
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.fullmatch(module)), None)
        return Change({}, alpha, self._rank_power)
