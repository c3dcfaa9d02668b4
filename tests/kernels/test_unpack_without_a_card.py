import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shared.kernels.unpack.types import PACKINGS
from tests.kernels.comfy_matrices import CASES

TYPES = [*PACKINGS, *CASES]


def python(*arguments, **environment):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "architecture", ["86", *(pytest.param(a, marks=pytest.mark.slow) for a in ("80", "89", "90", "120"))]
)
def test_every_type_compiles(architecture):
    shared = json.loads(python("tests.kernels.compile_unpack", architecture, *TYPES))
    assert len(shared) == len(TYPES)
    assert max(shared) <= 48 * 1024


def test_every_type_matches_its_twin_in_the_interpreter():
    assert f"{len(TYPES)} passed" in python("pytest", "-q", "tests/kernels/test_unpack.py", TRITON_INTERPRET="1")
