"""The interpolators and upscalers that the page offers: the built-in ones, and the files in the model folders."""

from pathlib import Path

from reelwright.catalogue.finishing_weights import listed_interpolators, listed_upscalers
from reelwright.job.settings import Settings
from reelwright.job.values import INTERPOLATORS, UPSCALERS

METHOD_KEYS = ("interpolator", "upscaler")


def listed_methods(key: str, settings: Settings) -> list[str]:
    """The values to offer for `interpolator` or `upscaler`. A file is listed by its name."""
    names, files = _known(key, settings)
    return list(dict.fromkeys([*names, *(file.name for file in files)]))


def is_listed(key: str, value: str, settings: Settings) -> bool:
    """Whether the value is on offer. A video's record names a listed file by its whole path."""
    names, files = _known(key, settings)
    return value in names or any(value in (file.name, str(file)) for file in files)


def _known(key: str, settings: Settings) -> tuple[list[str], list[Path]]:
    if key == "interpolator":
        return INTERPOLATORS, listed_interpolators(settings)
    return UPSCALERS, listed_upscalers(settings)
