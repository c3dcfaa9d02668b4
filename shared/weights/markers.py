"""Reads a ComfyUI file's markers: the JSON that says how each layer is quantised.

A marker is in the file's header, or in a `.comfy_quant` tensor beside its layer.
"""

import json
import re
from pathlib import Path
from typing import Any

from shared.errors import UserError
from shared.weights.containers import Header

Marker = dict[str, Any]  # `format`, and that format's options

_PREFIX = re.compile(r"^((model|diffusion_model)\.)+")


def read_markers(path: Path, header: Header) -> dict[str, Marker]:
    """The markers, by the file's own name for each module. If a module has both kinds, the header's wins."""
    try:
        stated: dict[str, Any] = {}
        for text in header.quantisation:
            stated |= _by_module(json.loads(text).get("layers", {}), header)
        for name, note in header.notes.items():
            module = name.removesuffix(".comfy_quant")
            if module not in stated:
                stated[module] = json.loads(note)
        return {module: _normalised(module, layer) for module, layer in stated.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f'"{path}" describes its quantisation in a way that Reelwright cannot read ({error}). Use another file.'
        ) from error


def _by_module(layers: dict[str, Any], header: Header) -> dict[str, Any]:
    """Renames the header's markers after the tensors' modules, whose names may have a different prefix.

    A marker that matches no weight keeps its name, so that it can be reported.
    """
    unprefixed = {_PREFIX.sub("", name): layer for name, layer in layers.items()}
    unmatched = dict(unprefixed)
    matched = {}
    for module in (name.removesuffix(".weight") for name in header.entries if name.endswith(".weight")):
        words = module.split(".")
        endings = (".".join(words[start:]) for start in range(len(words)))
        if name := next((ending for ending in endings if ending in unprefixed), None):
            matched[module] = unprefixed[name]
            unmatched.pop(name, None)
    return unmatched | matched


def _normalised(module: str, layer: Any) -> Marker:
    """A marker as one flat dictionary. Files also give a bare format name, or nest the options under "params"."""
    marker: Marker = {"format": layer} if isinstance(layer, str) else (layer.get("params") or {}) | layer
    if not isinstance(marker.get("format"), str):
        raise ValueError(f'the marker of "{module}" names no format')
    return marker
