import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # what one thread block may have
PYTHON = [sys.executable, "-m"]


GEFORCE = 86, 89, 120
FULL_RATE = "IMMA.16832.S8.S8"
# One such instruction is 16 x 8 x 32 multiply-adds, and a GeForce warp scheduler's matrix unit does 256 a clock.
CLOCKS_EACH = 16


def builds(architectures, sampled):
    return pytest.mark.parametrize(
        ("architecture", "extent"),
        [
            *((architecture, "main") for architecture in sampled),
            *(pytest.param(architecture, "all", marks=pytest.mark.slow) for architecture in architectures),
        ],
    )


@cache
def compiled(architecture, extent):
    command = [*PYTHON, "tests.kernels.compile_for", str(architecture), extent]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@builds(SHARED_KIB, sampled=(75, *GEFORCE, 90))
def test_kernels_compile_within_the_cards_shared_memory(architecture, extent):
    kernels = compiled(architecture, extent)
    expected = {"scale_sums", "add_norm"} if architecture == 75 else {"attention", "block_attention", "scaled_matmul"}
    assert expected <= {kernel["name"] for kernel in kernels}
    assert [kernel["name"] for kernel in kernels if kernel["shared"] > SHARED_KIB[architecture] * 1024] == []


@builds(GEFORCE, sampled=GEFORCE)
def test_on_a_geforce_the_matrix_unit_sets_the_pace_of_every_main_loop(architecture, extent):
    kernels = [kernel for kernel in compiled(architecture, extent) if kernel["loops"] is not None]
    assert {kernel["name"] for kernel in kernels} == {
        "attention",
        "block_attention",
        "scaled_matmul",
    }
    for kernel in kernels:
        assert kernel["loops"], kernel["name"]
        for loop in kernel["loops"]:
            matrix = {opcode.removesuffix(".SAT"): count for opcode, count in loop.items() if "MMA" in opcode}
            assert matrix.keys() == {FULL_RATE}, kernel["name"]
            assert [opcode for opcode in loop if opcode.startswith(("LDL", "STL"))] == [], f"{kernel['name']} spills"
            assert sum(loop.values()) < CLOCKS_EACH * matrix[FULL_RATE], kernel["name"]


@pytest.mark.slow
def test_kernels_match_their_twins_in_the_interpreter():
    files = [f"tests/kernels/test_{name}.py" for name in ("rowwise", "matmul", "int8_attention")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [*PYTHON, "pytest", "-q", "-m", "not gpu", *files]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 60  # or they might all have skipped
