"""Keeps other libraries from importing attention packages, one of which may be broken enough to abort the process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shared.attention.modes import modes


@contextmanager
def attention_packages_hidden() -> Iterator[None]:
    """diffusers looks for them once, as it is imported, and imports every one that it finds."""
    hidden = {name for mode in modes().values() for name in mode.packages} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
