"""Checks that two checkouts render the same frames on the CPU, bit for bit.

    python -m tools.same_frames OLD_CHECKOUT [NEW_CHECKOUT]

Each checkout runs the jobs of `tools.frame_cases` through its own command line, in one process. Eight-bit frames can
hide a small error, so the latents that each step saves are compared too. The new checkout must also skip the batches
that the old one finished, and resume the job that it left interrupted. The old checkout's results are kept.
"""

import argparse
import hashlib
import io
import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from safetensors import deserialize

HERE = Path(__file__).resolve()
INTERRUPTED = 130
COMPARED_FIELDS = ("attention", "density", "skipped_steps")


class SavedLatents:
    """An audit hook that hashes the latents which a job saves for resuming. It can also interrupt the job."""

    def __init__(self) -> None:
        self.hashes: list[str] = []
        self.interrupt_after: int | None = None

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "os.rename" or Path(arguments[1]).parent.name != "latents":
            return
        if len(self.hashes) == self.interrupt_after:
            raise KeyboardInterrupt
        digest = hashlib.sha256()
        for name, tensor in sorted(deserialize(Path(arguments[0]).read_bytes())):
            digest.update(name.encode() + tensor["data"])
        self.hashes.append(digest.hexdigest())


class Renderer:
    """Runs cases with one checkout. It lives in a child process, which imports that checkout's packages."""

    def __init__(self, checkout: Path, inputs: Path, results: Path) -> None:
        self._checkout = checkout
        self._inputs = inputs
        self._results = results
        self._latents = SavedLatents()
        sys.addaudithook(self._latents)
        sys.path.insert(0, str(checkout))

    def render_all(self, old_results: Path) -> None:
        for name, case in json.loads((self._inputs / "cases.json").read_text("utf-8")).items():
            flags = case.get("flags", [])
            self._render(name, flags, name)
            self._check_skipped(name, flags, old_results / name)
            if "interrupt_after" in case:
                self._render_in_two_runs(name, flags, case["interrupt_after"], old_results)

    def _check_skipped(self, case: str, flags: list[str], finished: Path) -> None:
        _, lines = self._batch(case, [*flags, "--dry-run"], finished)
        if {line["status"] for line in lines} != {"skipped"}:
            sys.exit(f'The batch "{case}" would run again, although its frames are in {finished}.')

    def _render_in_two_runs(self, case: str, flags: list[str], interrupt_after: int, old_results: Path) -> None:
        """Interrupts the case. Then resumes it twice: from that run, and from the old checkout's interrupted run."""
        stopped = f"{case}-interrupted"
        self._render(case, flags, stopped, interrupt_after)
        for run, source in ((f"{case}-from-own", self._results), (f"{case}-from-old", old_results)):
            shutil.copytree(source / stopped / "home", self._results / run / "home")
            self._render(case, flags, run)

    def _render(self, case: str, flags: list[str], run: str, interrupt_after: int | None = None) -> None:
        """Runs a case with a home and an output folder of its own, and writes `report.json` there."""
        folder = self._results / run
        os.environ["REELWRIGHT_HOME"] = str(folder / "home")
        self._latents.hashes = []
        self._latents.interrupt_after = interrupt_after
        status, lines = self._batch(case, flags, folder)
        if status != (0 if interrupt_after is None else INTERRUPTED):
            sys.exit(f'The run "{run}" ended with exit status {status}.')
        report = {"jobs": {line["job"]["name"]: line for line in lines}, "latents": self._latents.hashes}
        (folder / "report.json").write_text(json.dumps(report, indent=1), "utf-8")

    def _batch(self, case: str, flags: list[str], output_folder: Path) -> tuple[Any, list[Any]]:
        """Runs the command line in this process. Returns the exit status and the lines of JSON."""
        common_flags = ["--device", "cpu", "--format", "png", "--output-dir", str(output_folder), "--json"]
        sys.argv = ["wgp.py", "batch", str(self._inputs / f"batch-{case}.json"), *common_flags, *flags]
        status = None
        # Jobs save their latents at timed intervals. This fake clock runs so fast that they save after every step.
        with redirect_stdout(io.StringIO()) as stdout, mock.patch("time.monotonic", itertools.count(0, 60).__next__):
            try:
                runpy.run_path(str(self._checkout / "wgp.py"), run_name="__main__")
            except SystemExit as ending:
                status = ending.code
        return status, [json.loads(line) for line in stdout.getvalue().splitlines()]


def render(checkout: Path, inputs: Path, results: Path, old_results: Path) -> None:
    """Renders every case with the checkout, in a child process."""
    print(f"Rendering with {checkout}")
    command = [sys.executable, "-P", HERE, "--child", checkout, inputs, results, old_results]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    child = subprocess.run(command, env=environment, cwd=inputs, stderr=subprocess.PIPE, text=True)
    if child.returncode:
        sys.exit(f"{child.stderr[-4000:]}\nRendering with {checkout} failed.")


def baseline_of(checkout: Path, keep: Path) -> tuple[Path, Path]:
    """The folders of the inputs and of the old checkout's results. Both are made once for a commit and its cases."""
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "--short", "HEAD"], text=True).strip()
    cases = hashlib.sha256(HERE.with_name("frame_cases.py").read_bytes()).hexdigest()[:8]
    folder = keep / f"{commit}-{cases}"
    inputs = folder / "inputs"
    results = folder / "old"
    if not (inputs / "cases.json").exists():
        from tools.frame_cases import write_cases  # imports diffusers, which takes seconds

        shutil.rmtree(folder, ignore_errors=True)
        write_cases(inputs)
    if not (results / "complete").exists():
        shutil.rmtree(results, ignore_errors=True)
        render(checkout, inputs, results, results)
        (results / "complete").touch()
    return inputs, results


def read_frames(folder: Path) -> np.ndarray:
    return np.stack([Image.open(file) for file in sorted(folder.glob("*.png"))]).astype(int)


def differences(old: Path, new: Path) -> list[str]:
    """How two runs of one case differ."""
    old_report = json.loads((old / "report.json").read_text("utf-8"))
    new_report = json.loads((new / "report.json").read_text("utf-8"))
    found = []
    for job, old_result in old_report["jobs"].items():
        old_frames = read_frames(old / job)
        new_frames = read_frames(new / job)
        if old_frames.shape != new_frames.shape:
            found.append(f"{job}: frames of shape {old_frames.shape} became {new_frames.shape}")
        elif (error := np.abs(old_frames - new_frames)).any():
            found.append(f"{job}: {np.count_nonzero(error)} of {error.size} values differ, by up to {error.max()}")
        for field in COMPARED_FIELDS:
            if old_result[field] != new_report["jobs"][job][field]:
                found.append(f"{job}: {field} {old_result[field]} became {new_report['jobs'][job][field]}")
    pairs = list(itertools.zip_longest(old_report["latents"], new_report["latents"]))
    unequal = [number for number, (before, after) in enumerate(pairs, start=1) if before != after]
    if unequal:
        found.append(f"the latents differ in {len(unequal)} of {len(pairs)} saves, first in save {unequal[0]}")
    return found


def compare(old_results: Path, new_results: Path) -> bool:
    """Prints a verdict on each run, and returns whether all are the same."""
    all_same = True
    for report in sorted(old_results.glob("*/report.json")):
        run = report.parent.name
        found = differences(old_results / run, new_results / run)
        print(f"{run:22} {'DIFFERENT' if found else 'same'}")
        for difference in found:
            print(f"    {difference}")
        all_same = all_same and not found
    return all_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, help="a git checkout without changes, such as a worktree")
    parser.add_argument("new", type=Path, nargs="?", default=HERE.parents[1], help="by default, this checkout")
    parser.add_argument("--keep", type=Path, default=Path("build/same-frames"), help="where the old results are kept")
    arguments = parser.parse_args()
    keep = arguments.keep.resolve()
    inputs, old_results = baseline_of(arguments.old.resolve(), keep)
    new_results = Path(tempfile.mkdtemp(prefix="new-", dir=old_results.parent))
    render(arguments.new.resolve(), inputs, new_results, old_results)
    if not compare(old_results, new_results):
        sys.exit(f"The frames are in {old_results} and {new_results}.")
    print(f"All {len(list(new_results.glob('*/*/*.png')))} frames are identical, and so are the saved latents.")
    shutil.rmtree(new_results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        checkout, inputs, results, old_results = map(Path, sys.argv[2:])
        Renderer(checkout, inputs, results).render_all(old_results)
    else:
        main()
