import json
import subprocess
import sys
from pathlib import Path

# Prints the cache key of every Triton function, asking for them in the order that the argument gives.
KEYS = """
import importlib, json, pkgutil, sys
import triton
import shared.kernels

step = int(sys.argv[1])
names = [module.name for module in pkgutil.walk_packages(shared.kernels.__path__, "shared.kernels.")]
values = [value for name in names[::step] for value in vars(importlib.import_module(name)).values()]
functions = [value for value in values if isinstance(value, triton.JITFunction)]
functions.sort(key=lambda function: (function.__module__, function.starting_line_number))
print(json.dumps({f"{each.__module__}.{each.__name__}": each.cache_key for each in functions[::step]}))
"""


def keys(step):
    output = subprocess.check_output([sys.executable, "-c", KEYS, str(step)], cwd=Path(__file__).parents[2])
    return json.loads(output)


def test_a_kernel_has_one_cache_key_whichever_kernel_runs_first():
    forwards = keys(1)
    assert "shared.kernels.rowwise.add_norm" in forwards
    assert keys(-1) == forwards
