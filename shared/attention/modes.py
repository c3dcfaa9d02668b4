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
# Modes that skip blocks of a video's tokens: see `shared.attention.sparse`.
SPARSE = "sol", "radial", "sparge", "vsa", "sla", "veda", "vdn"
# The sparse modes that have weights of their own, each with the layer that only a checkpoint trained with it has.
TRAINED = {"vsa": "to_gate_compress", "sla": "proj_l"}
# The sparse modes whose weights are files beside the checkpoint, so a job runs them only if it names the mode.
WITH_OWN_FILES = "veda", "vdn"
# Modes that other tools offer, and why we do not. A family that has weights for one of `SPARSE` does offer it.
REFUSED = {
    "veda": "it needs a trained predictor of blocks, and none is published for these models",
    "vdn": "it is an architecture of its own, and these models have no weights for it",
    "chipmunk": "it is not planned yet, as it needs another kernel and a cache of every layer's output",
}


@dataclass(frozen=True)
class Mode:
    """What is known of an attention mode before its backend is imported."""

    loader: str  # "module:function"; a function from a device to a Backend or, for SPARSE modes, a Method class
    remedy: str  # what to do when it cannot run
    packages: tuple[str, ...] = ()  # the import names that can serve it
    bundled: bool = False  # whether it runs without any of those packages
    bits: int = 16  # its precision, as an upper bound on `Backend.bits`
    major: int | None = None  # the package's required major version, where two modes share a package name

    def found(self) -> list[str]:
        """Those of its packages that are installed."""
        return [name for name in self.packages if is_importable(name)]

    def installed(self) -> bool:
        """Whether what it needs is present. Only a trial shows whether it works."""
        if self.major:
            version = version_of(self.packages[0])
            if version and not version.startswith(f"{self.major}."):
                return False
        return self.bundled or bool(self.found())


def _built_in_loader(name: str) -> str:
    return f"shared.attention.backends.{name}:load"


_BUILT_IN = {
    "sdpa": Mode(_built_in_loader("sdpa"), "Reinstall torch", bundled=True),
    "int8": Mode(_built_in_loader("int8"), _TRITON, bundled=True, bits=8),
    "cudnn": Mode(
        _built_in_loader("cudnn"), "Install a CUDA build of torch, for an NVIDIA card from RTX 30 on", bundled=True
    ),
    "flash": Mode(
        _built_in_loader("flash"),
        "Install a build of flash-attn 2, 3 or 4 for this card and this torch",
        ("flash_attn", "flash_attn_3", "flash_attn_interface"),
        bundled=True,
    ),
    "xformers": Mode(
        _built_in_loader("xformers"), "Install xformers and mslk from PyTorch's index for this torch", ("xformers",)
    ),
    "sage": Mode(_built_in_loader("sage"), how_to_install("sageattention==1.0.6"), ("sageattention",), bits=8, major=1),
    "sage2": Mode(
        _built_in_loader("sage2"),
        f"Install sageattention 2 for this card {_SAGE_SOURCE}",
        ("sageattention",),
        bits=8,
        major=2,
    ),
    "sage3": Mode(
        _built_in_loader("sage3"), f"Install sageattn3 for an RTX 50 card {_SAGE_SOURCE}", ("sageattn3",), bits=4
    ),
    "kitchen": Mode(_built_in_loader("kitchen"), how_to_install("comfy-kitchen"), ("comfy_kitchen",), bits=8),
    **{name: Mode(f"shared.attention.sparse.{name}:{name.title()}", _TRITON, bundled=True, bits=8) for name in SPARSE},
}


@cache
def modes() -> Mapping[str, Mode]:
    """All modes by name: the built-in ones, and those that plug-ins add. A plug-in cannot replace a built-in mode."""
    found = dict(_BUILT_IN)
    for entry_point in metadata.entry_points(group=ENTRY_POINTS):
        name = entry_point.name.lower()
        if name != "auto" and name not in _BUILT_IN:
            package = entry_point.module.split(".")[0]
            found[name] = Mode(entry_point.value, f"Reinstall the package of {entry_point.module}", (package,))
    return found


def mode_names() -> list[str]:
    return ["auto", *modes()]


def cannot_run(name: str, reason: str) -> str:
    """The error message for a mode that fails, with its remedy."""
    other = "a model that was not trained with it" if name in TRAINED else '"auto"'
    return f'Attention "{name}" cannot run: {reason.rstrip(".")}. {modes()[name].remedy}, or choose {other}.'


def refusal(name: str) -> str | None:
    """The error message for a mode that other tools offer and we do not. None for any other name."""
    if name in modes() or name not in REFUSED:
        return None
    return f'Attention "{name}" is not offered: {REFUSED[name]}. For sparse attention, choose "sol".'


def is_importable(name: str) -> bool:
    """Whether a package can be found, without importing it."""
    if name in sys.modules:
        return sys.modules[name] is not None  # None blocks the import
    return find_spec(name) is not None


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
