import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_beside(folder, neighbour, code):
    """Runs a user's script that has a module of the user's own beside it."""
    (folder / neighbour).parent.mkdir(exist_ok=True)
    (folder / neighbour).write_text("")
    (folder / "script.py").write_text(code)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, folder / "script.py"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("neighbour", ["models.py", "shared.py", "models/__init__.py"])
def test_a_module_that_hides_one_of_our_packages_is_named(tmp_path, neighbour):
    last_line = run_beside(tmp_path, neighbour, "from reelwright import generate").stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and f'"{tmp_path / neighbour}"' in last_line and "Rename" in last_line


@pytest.mark.parametrize(
    ("neighbour", "code"),
    [
        ("models.py", "from reelwright import Job, UserError"),
        ("models/wan.safetensors", "import reelwright; reelwright._refuse_clash('models')"),
    ],
)
def test_a_neighbour_that_does_no_harm_is_allowed(tmp_path, neighbour, code):
    done = run_beside(tmp_path, neighbour, code)
    assert done.returncode == 0, done.stderr


def test_no_message_advises_a_module_that_the_wheel_lacks():
    for file in (file for package in ("shared", "models", "reelwright") for file in (ROOT / package).rglob("*.py")):
        for module in re.findall(r" -m ([\w.]*\w)", file.read_text(encoding="utf-8")):
            assert not module.startswith(("tools", "benchmarks", "tests")), file
            if module.startswith("reelwright"):
                assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), file
