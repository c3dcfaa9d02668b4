"""How long `models` takes for a folder of 20,000 files with 200 checkpoints: python -m benchmarks.library

The checkpoints have the real models' headers, in five formats, and are sparse files. Each time is that of the whole
command in a new process, Python's start included. The benchmark fails if listing again takes a second or more.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks.timing import report
from reelwright.catalogue.definition import read_definitions
from tools.hollow import write_hollow

LAUNCHER = Path(__file__).parents[1] / "wgp.py"
FILES = 20_000
CHECKPOINTS = 200
FOLDERS = 400
REPEATS = 7
LIMIT = 1.0  # seconds
FORMATS = [("F16", ".safetensors"), ("F8_E4M3", ".safetensors"), ("rotated I8", ".safetensors")]
FORMATS += [("Q4_K", ".gguf"), ("Q8_0", ".gguf")]


def fill(root: Path) -> None:
    """Checkpoints of every bundled shape, among the previews and notes that model managers save."""
    shapes = [definition.transformer.shapes() for definition in read_definitions().values() if definition.transformer]
    for number, model, (stored, suffix) in zip(range(CHECKPOINTS), cycle(shapes), cycle(FORMATS)):
        write_hollow(root / f"diffusion_models/set{number % 20}/harbour_v{number}{suffix}", model, stored)
    for number, suffix in zip(range(FILES - CHECKPOINTS), cycle((".png", ".json", ".txt", ".mp4"))):
        file = root / f"previews/set{number % FOLDERS}/{number}{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def list_models(root: Path) -> tuple[float, float]:
    """The command's wall time and processor time, in seconds. Windows does not report the second."""
    command = [sys.executable, str(LAUNCHER), "models", "--model-folder", str(root)]
    before = os.times()
    start = time.perf_counter()
    listing = subprocess.run(command, check=True, capture_output=True).stdout
    wall = time.perf_counter() - start
    after = os.times()
    if (listed := listing.count(b"A finetune or a renamed file")) != CHECKPOINTS:
        sys.exit(f"{listed} of {CHECKPOINTS} checkpoints were listed.")
    return wall, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REELWRIGHT_HOME"] = str(Path(folder, "home"))
        # As in a user's install, Python keeps its compiled modules after the first run.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        root = Path(folder, "models")
        fill(root)
        wall, processor = list_models(root)
        report("first listing", seconds=wall, processor_seconds=processor)
        wall, processor = map(statistics.median, zip(*(list_models(root) for _ in range(REPEATS)), strict=True))
        report("listed again", seconds=wall, processor_seconds=processor)
    if wall >= LIMIT:
        sys.exit(f"Listing again took {wall:.2f} s. The limit is {LIMIT:g} s.")


if __name__ == "__main__":
    main()
