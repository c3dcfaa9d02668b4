"""Keeps other libraries from importing attention packages, one of which may be broken enough to abort the process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shared.attention.modes import modes


@contextmanager
def attention_packages_hidden() -> Iterator[None]:
    """Makes the attention packages that are not yet imported look absent.

    Import diffusers inside this: it looks for them once, as it is imported, and imports every one that it finds.
    """
    packages = {name for mode in modes().values() for name in mode.packages}
    hidden = packages - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None blocks an import
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
