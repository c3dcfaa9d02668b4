"""The demo's 48 prompts on the exact path and faster ones, scored from pixels: python -m benchmarks.demo [PATH...]"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.timing import report
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from tools.demo.score import PROMPTS, score

PATHS: dict[str, dict[str, Any]] = {
    "8-bit": {"attention": "int8", "precision": "fp8"},
    "int8": {"attention": "int8", "precision": "int8"},
    "magcache": {"quality": "exact", "cache": "magcache"},
    # The demo's tokens fill five attention blocks, so the neighbours that sol always keeps give a density of 52 %.
    "sol": {"quality": "exact", "attention": "sol", "density": 0.01},
    "sparge": {"quality": "exact", "attention": "sparge", "density": 0.5},
}


def clips_of(runner: Runner, path: str, options: dict[str, Any]) -> np.ndarray:
    clips, results = [], []
    for seed, prompt in enumerate(PROMPTS):
        job = Job.parse({"model": "demo", "prompt": prompt, "seed": seed, "format": "png", **options})
        results.append(runner.generate(job))
        files = sorted(Path(str(results[-1].output)).glob("*.png"))
        clips.append(np.stack([np.asarray(Image.open(file)) for file in files]))
    report(
        f"demo, {path}",
        machine=runner.machine.name,
        right=int(sum(score(frames, prompt).passed for frames, prompt in zip(clips, PROMPTS, strict=True))),
        of=len(PROMPTS),
        density=float(np.mean([result.density or 1 for result in results])),
        skipped_steps=len(results[0].skipped_steps),
    )
    return np.stack(clips)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=", ".join(PATHS))
    paths = parser.parse_args().paths or list(PATHS)
    if unknown := set(paths) - set(PATHS):
        parser.error(f"unknown paths: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as outputs:
        runner = Runner(Settings(output_dir=outputs))
        exact = clips_of(runner, "exact", {"quality": "exact"}).astype(np.float32)
        for path in paths:
            errors = np.square(exact - clips_of(runner, path, PATHS[path])).mean((1, 2, 3, 4))
            psnr = 10 * np.log10(255**2 / errors)
            report(f"demo PSNR, {path} against exact", median=float(np.median(psnr)), worst=float(psnr.min()))


if __name__ == "__main__":
    main()
