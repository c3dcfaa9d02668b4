"""The attention modes that exist, known without importing any of them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from shared.errors import how_to_install

ENTRY_POINTS = "reelwright.attention"
_SAGE_SOURCE = "from github.com/thu-ml/SageAttention"
_TRITON = "Install Triton and a C compiler, for an NVIDIA card from RTX 30 on"
SPARSE = "sol", "radial", "sparge", "vsa"
REFUSED = {
    "veda": "it needs a trained predictor of blocks, and none is published for these models",
    "vdn": "it is an architecture of its own, and these models have no weights for it",
    "chipmunk": "it is not planned yet, as it needs another kernel and a cache of every layer's output",
}


@dataclass(frozen=True)
class Mode:
    loader: str  # "module:function"; the function takes a device and returns a Backend. For SPARSE, a Method
    remedy: str  # what to do when it cannot run
    packages: tuple[str, ...] = ()  # the import names that can serve it
    bundled: bool = False  # runs without any of them
    bits: int = 16  # the most that its Backend can declare
    major: int | None = None  # for two modes whose packages share a name

    def found(self) -> list[str]:
        return [name for name in self.packages if is_importable(name)]

    def installed(self) -> bool:
        if self.major and (version := version_of(self.packages[0])) and not version.startswith(f"{self.major}."):
            return False
        return self.bundled or bool(self.found())


def _ours(name: str) -> str:
    return f"shared.attention.backends.{name}:load"


_BUILT_IN = {
    "sdpa": Mode(_ours("sdpa"), "Reinstall torch", bundled=True),
    "int8": Mode(_ours("int8"), _TRITON, bundled=True, bits=8),
    "cudnn": Mode(_ours("cudnn"), "Install a CUDA build of torch, for an NVIDIA card from RTX 30 on", bundled=True),
    "flash": Mode(
        _ours("flash"),
        "Install a build of flash-attn 2, 3 or 4 for this card and this torch",
        ("flash_attn", "flash_attn_3", "flash_attn_interface"),
        bundled=True,
    ),
    "xformers": Mode(_ours("xformers"), "Install xformers and mslk from PyTorch's index for this torch", ("xformers",)),
    "sage": Mode(_ours("sage"), how_to_install("sageattention==1.0.6"), ("sageattention",), bits=8, major=1),
    "sage2": Mode(
        _ours("sage2"), f"Install sageattention 2 for this card {_SAGE_SOURCE}", ("sageattention",), bits=8, major=2
    ),
    "sage3": Mode(_ours("sage3"), f"Install sageattn3 for an RTX 50 card {_SAGE_SOURCE}", ("sageattn3",), bits=4),
    "kitchen": Mode(_ours("kitchen"), how_to_install("comfy-kitchen"), ("comfy_kitchen",), bits=8),
    **{name: Mode(f"shared.attention.sparse.{name}:{name.title()}", _TRITON, bundled=True, bits=8) for name in SPARSE},
}


@cache
def modes() -> Mapping[str, Mode]:
    added = {
        point.name.lower(): Mode(point.value, f"Reinstall the package of {point.module}", (point.module.split(".")[0],))
        for point in metadata.entry_points(group=ENTRY_POINTS)
    }
    return _BUILT_IN | {name: mode for name, mode in added.items() if name != "auto" and name not in _BUILT_IN}


def mode_names() -> list[str]:
    return ["auto", *modes()]


def cannot_run(name: str, reason: str) -> str:
    return f'Attention "{name}" cannot run: {reason.rstrip(".")}. {modes()[name].remedy}, or choose "auto".'


def refusal(name: str) -> str | None:
    """For a mode that users may know from elsewhere."""
    if name in modes() or name not in REFUSED:
        return None
    return f'Attention "{name}" is not offered: {REFUSED[name]}. For sparse attention, choose "sol".'


def is_importable(name: str) -> bool:
    return sys.modules[name] is not None if name in sys.modules else find_spec(name) is not None


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
