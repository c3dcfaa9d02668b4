import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # what one thread block may have
PYTHON = [sys.executable, "-m"]
SAMPLE = "not dominant_key and not other"  # the interpreter is slow, so only the default launch shape


@pytest.mark.parametrize(
    ("architecture", "extent"),
    [
        *((architecture, "main") for architecture in (86, 89, 90, 120)),
        *(pytest.param(architecture, "all", marks=pytest.mark.slow) for architecture in SHARED_KIB),
    ],
)
def test_kernels_compile_within_the_cards_shared_memory(architecture, extent):
    command = [*PYTHON, "tests.kernels.compile_for", str(architecture), extent]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {"attention", "block_attention"} <= dict(kernels).keys()
    assert [name for name, shared in kernels if shared > SHARED_KIB[architecture] * 1024] == []


@pytest.mark.parametrize("selection", [SAMPLE, pytest.param("", marks=pytest.mark.slow)], ids=["sample", "all"])
def test_kernels_match_their_twins_in_the_interpreter(selection):
    files = [f"tests/kernels/test_{name}.py" for name in ("rowwise", "matmul", "int8_attention")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [*PYTHON, "pytest", "-q", "-m", "not gpu", "-k", selection, *files]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
