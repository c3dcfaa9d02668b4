"""The versions that matter in a bug report. Reading them imports neither torch nor any package that they name."""

import platform
import runpy
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pynvml

from reelwright import __version__
from shared.attention.modes import version_of
from shared.memory import system

ABSENT = "none"
REQUIRED = "diffusers", "transformers", "safetensors", "gguf", "huggingface_hub", "av", "gradio"
ATTENTION = "sageattention", "sageattn3", "flash-attn", "flash-attn-3", "flash-attn-4", "xformers", "comfy-kitchen"
OPTIONAL = *ATTENTION, "mmgp", "ray"


def versions() -> dict[str, str]:
    """The versions, by name. A missing one is "none", but optional packages are listed only if installed."""
    found = {
        "Reelwright": __version__,
        "Python": platform.python_version(),
        "system": f"{system.read_host().system} ({platform.platform()})",
        "driver": _driver(),
        "CUDA build": _cuda_build(),
        "torch": metadata.version("torch"),
        "Triton": version_of("triton") or version_of("triton-windows"),
    }
    found |= {package: version_of(package) for package in REQUIRED}
    found |= {package: version for package in OPTIONAL if (version := version_of(package))}
    return {name: version or ABSENT for name, version in found.items()}


def _driver() -> str | None:
    """The NVIDIA driver's version."""
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:  # no NVIDIA driver
        return None


def _cuda_build() -> str | None:
    """The CUDA that torch was built for, from `torch/version.py` alone. PyPI's version number does not state it."""
    spec = find_spec("torch")
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return f"ROCm {build['hip']}" if build.get("hip") else build["cuda"]
