"""What a ComfyUI file says about its quantised layers, in its header or in a tensor beside each layer."""

import json
import re
from pathlib import Path
from typing import Any

from shared.errors import UserError
from shared.weights.containers import Header

Marker = dict[str, Any]  # `format`, and that format's options

_PREFIX = re.compile(r"^((model|diffusion_model)\.)+")


def read_markers(path: Path, header: Header) -> dict[str, Marker]:
    """By the file's own name for each module. Where the header and a tensor both describe one, the header wins."""
    try:
        stated: dict[str, Any] = {}
        for text in header.quantisation:
            stated |= _in_modules(json.loads(text).get("layers", {}), header)
        for name, note in header.notes.items():
            if (module := name.removesuffix(".comfy_quant")) not in stated:
                stated[module] = json.loads(note)
        return {module: _flattened(module, layer) for module, layer in stated.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f'"{path}" describes its quantisation in a way that Reelwright cannot read ({error}). Use another file.'
        ) from error


def _in_modules(layers: dict[str, Any], header: Header) -> dict[str, Any]:
    """The header's names and the tensors' may differ by a prefix. A layer that has no weight keeps its name."""
    unprefixed = {_PREFIX.sub("", name): layer for name, layer in layers.items()}
    unmatched, matched = dict(unprefixed), {}
    for module in (name.removesuffix(".weight") for name in header.entries if name.endswith(".weight")):
        words = module.split(".")
        endings = (".".join(words[start:]) for start in range(len(words)))
        if name := next((ending for ending in endings if ending in unprefixed), None):
            matched[module] = unprefixed[name]
            unmatched.pop(name, None)
    return unmatched | matched


def _flattened(module: str, layer: Any) -> Marker:
    marker: Marker = {"format": layer} if isinstance(layer, str) else (layer.get("params") or {}) | layer
    if not isinstance(marker.get("format"), str):
        raise ValueError(f'the marker of "{module}" names no format')
    return marker
