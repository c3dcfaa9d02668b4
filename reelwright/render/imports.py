"""Imports torch and a model's libraries. That takes many seconds, in which the weights can be read and loaded."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from models.family import Family
from shared.attention.shield import attention_packages_hidden

# How long an import may keep the GIL from a thread that waits for it. Loading a block asks for it hundreds of times.
_SWITCH_INTERVAL = 0.0002  # seconds
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred frozen objects. More are the host program's.


def import_pipeline() -> None:
    """Imports torch and `render/pipeline.py`: all that it takes to load a transformer."""
    with _importing(), attention_packages_hidden():
        import_module("reelwright.render.pipeline")


def import_libraries(family: Family) -> None:
    """Imports what the family's encoders and solvers need, such as diffusers and transformers."""
    with _importing():
        family.import_runtime()


def has_libraries() -> bool:
    """Whether this process has done the slow part of `import_libraries`."""
    return "diffusers" in sys.modules


@contextmanager
def _importing() -> Iterator[None]:
    """Gives other threads their turns sooner, and pauses the garbage collector: imports make little garbage."""
    interval = sys.getswitchinterval()
    was_collecting = gc.isenabled()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.disable()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            # This makes the new objects old without looking at them. Otherwise three collections would walk them all.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()
