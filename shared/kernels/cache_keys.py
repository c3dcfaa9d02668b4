"""Gives each kernel the same key in Triton's disk cache in every process, so that it is compiled only once.

Triton hashes a kernel when it first runs. The hash includes the constants of a helper that it calls only if another
kernel has called that helper before. So the key would depend on the order in which a process first runs its kernels.
"""

from collections.abc import Mapping

import triton


def settle_cache_keys(module: Mapping[str, object]) -> None:
    """Hashes a module's Triton functions in a fixed order. Call it on the module's last line, with `globals()`."""
    for value in module.values():
        if isinstance(value, triton.JITFunction):  # none is, in Triton's interpreter
            hash(value)
