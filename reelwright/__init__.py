"""Video from the Wan diffusion transformers. Exports load on first use, so importing this costs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.wan.transformer import WanTransformer
    from reelwright.job.options import Job
    from reelwright.runner import generate
    from shared.attention.api import pay_attention, pay_attention_packed
    from shared.errors import UserError

__version__ = "0.1.0"
__all__ = ["Job", "UserError", "WanTransformer", "generate", "pay_attention", "pay_attention_packed"]

_MODULES = {
    "Job": "reelwright.job.options",
    "UserError": "shared.errors",
    "WanTransformer": "models.wan.transformer",
    "generate": "reelwright.runner",
    "pay_attention": "shared.attention.api",
    "pay_attention_packed": "shared.attention.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
