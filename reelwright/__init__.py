"""Video from the Wan diffusion transformers. Exports load on first use, so importing this costs no torch."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.wan.transformer import WanTransformer
    from reelwright.engine import Engine
    from reelwright.finishing.files import finish
    from reelwright.job.options import Job
    from reelwright.runner import generate
    from shared.attention.api import pay_attention, pay_attention_packed
    from shared.errors import Cancelled, UserError

__version__ = "0.1.0"
__all__ = [
    "Cancelled",
    "Engine",
    "Job",
    "UserError",
    "WanTransformer",
    "finish",
    "generate",
    "pay_attention",
    "pay_attention_packed",
]

_MODULES = {
    "Cancelled": "shared.errors",
    "Engine": "reelwright.engine",
    "Job": "reelwright.job.options",
    "UserError": "shared.errors",
    "WanTransformer": "models.wan.transformer",
    "finish": "reelwright.finishing.files",
    "generate": "reelwright.runner",
    "pay_attention": "shared.attention.api",
    "pay_attention_packed": "shared.attention.api",
}


def _refuse_clash(package: str) -> None:
    """Raises `ImportError` if the name of one of our top-level packages leads to someone else's module."""
    spec = find_spec(package)
    found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    ours = Path(__file__).parents[1] / package / "__init__.py"
    if found and Path(found).resolve() != ours.resolve():
        raise ImportError(
            f'Reelwright has a package named "{package}", but Python finds "{found}" under that name first. '
            "Rename that file or its folder, or move it off the import path, which includes your script's folder.",
            name=package,
        )


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("Engine", "WanTransformer", "finish", "generate"):  # the others work beside a user's own "models"
        _refuse_clash("models")
    return getattr(import_module(_MODULES[name]), name)


_refuse_clash("shared")
