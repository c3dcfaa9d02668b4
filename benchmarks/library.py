"""How long `models` takes for a folder of 20,000 files with 200 checkpoints: python -m benchmarks.library

The checkpoints have the real models' headers, in five formats, and are sparse files. The listing is timed alone, and
as a whole command in a new process, beside the start that any command takes. The benchmark fails if the listing alone
takes a second or more when the cache is filled.
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import cycle
from pathlib import Path

from benchmarks.timing import report
from reelwright.catalogue.definition import read_definitions
from reelwright.cli.listings import list_models
from reelwright.job.settings import Settings
from tools.hollow import write_hollow

LAUNCHER = Path(__file__).parents[1] / "wgp.py"
FILES = 20_000
CHECKPOINTS = 200
FOLDERS = 400
REPEATS = 5
LIMIT = 1.0  # seconds
FORMATS = [("F16", ".safetensors"), ("F8_E4M3", ".safetensors"), ("rotated I8", ".safetensors")]
FORMATS += [("Q4_K", ".gguf"), ("Q8_0", ".gguf")]


def fill(root: Path) -> None:
    """Checkpoints of every bundled shape, among the previews and notes that model managers save."""
    of_wan = [definition for definition in read_definitions().values() if definition.family == "wan"]
    shapes = [definition.transformer.shapes() for definition in of_wan if definition.transformer]
    for number, model, (stored, suffix) in zip(range(CHECKPOINTS), cycle(shapes), cycle(FORMATS)):
        write_hollow(root / f"diffusion_models/set{number % 20}/harbour_v{number}{suffix}", model, stored)
    for number, suffix in zip(range(FILES - CHECKPOINTS), cycle((".png", ".json", ".txt", ".mp4"))):
        file = root / f"previews/set{number % FOLDERS}/{number}{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def run_command(*flags: str) -> None:
    subprocess.run([sys.executable, LAUNCHER, "models", *flags], check=True, capture_output=True)


def list_here(root: Path) -> None:
    """Searches the folder, reads the cache from disk and prints, as the command does."""
    with redirect_stdout(io.StringIO()) as listing:
        list_models(Settings(model_folders=(str(root),)), as_json=False)
    if (listed := listing.getvalue().count("A finetune or a renamed file")) != CHECKPOINTS:
        sys.exit(f"{listed} of {CHECKPOINTS} checkpoints were listed.")


def measure(what: str, work: Callable[[], None], repeats: int = REPEATS) -> float:
    """Reports the median wall time and processor time, and returns the wall time."""
    walls = []
    processor_times = []
    for _ in range(repeats):
        start = time.perf_counter()
        processor_start = sum(os.times()[:4])
        work()
        walls.append(time.perf_counter() - start)
        processor_times.append(sum(os.times()[:4]) - processor_start)
    report(what, seconds=statistics.median(walls), processor_seconds=statistics.median(processor_times))
    return statistics.median(walls)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REELWRIGHT_HOME"] = str(Path(folder, "home"))
        # As in a user's install, Python keeps its compiled modules after the first run.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        root = Path(folder, "models")
        fill(root)
        measure("first listing", lambda: list_here(root), repeats=1)
        again = measure("listed again", lambda: list_here(root))
        measure("listed again, as a command", lambda: run_command("--model-folder", str(root)))
        measure("the command's start alone", lambda: run_command("--help"))
    if again >= LIMIT:
        sys.exit(f"Listing again took {again:.2f} s. The limit is {LIMIT:g} s.")


if __name__ == "__main__":
    main()
