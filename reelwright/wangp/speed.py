"""Imports the settings for step caches and sparse attention."""

from typing import Any

from reelwright.catalogue.step_cache_constants import bundled_constants
from reelwright.wangp.report import ImportReport

_CACHES = {"tea": "TeaCache", "mag": "MagCache"}
_WANGPS_RADIAL = {"attention": "radial", "radial_decay": 1, "dense_steps": 0, "dense_layers": 0}


def speed_keys(settings: dict[str, Any], model: str | None, report: ImportReport) -> dict[str, Any]:
    """The job keys for the step cache and for sparse attention.

    `model` is the id of the bundled model that will run, or of a finetune's base.
    """
    keys: dict[str, Any] = {}
    if kind := str(settings.get("skip_steps_cache_type") or "").lower():
        name = _CACHES.get(kind, kind[:40])
        constants = bundled_constants(model or "")
        if kind in _CACHES and getattr(constants, name.lower(), None):
            keys["cache"] = name.lower()
            report.changed(
                "skip_steps_cache_type",
                f"{name} runs with its authors' threshold and first steps, not towards a speed-up. "
                "A higher --cache-threshold skips more.",
            )
        else:
            report.unsupported("skip_steps_cache_type", f"{name} has no constants for this model: every step runs.")
    if str(settings.get("override_attention")).lower() == "radial":
        keys |= _WANGPS_RADIAL
        report.applied("override_attention")
    return keys
