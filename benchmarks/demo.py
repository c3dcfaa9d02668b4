"""The demo's 48 prompts on the exact and the 8-bit path, scored from pixels: python -m benchmarks.demo"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import report
from reelwright import Job
from reelwright.runner import Runner
from reelwright.settings import Settings
from tools.demo.score import PROMPTS, score

PATHS = {"exact": {"quality": "exact"}, "8-bit": {"attention": "int8", "precision": "fp8"}}


def clip(runner: Runner, prompt: str, seed: int, options: dict[str, str]) -> np.ndarray:
    job = Job.parse({"model": "demo", "prompt": prompt, "seed": seed, "format": "png", **options})
    folder = Path(str(runner.generate(job).output))
    return np.stack([np.asarray(Image.open(file)) for file in sorted(folder.glob("*.png"))])


def main() -> None:
    clips = {}
    with tempfile.TemporaryDirectory() as outputs:
        runner = Runner(Settings(output_dir=outputs))
        for path, options in PATHS.items():
            clips[path] = np.stack([clip(runner, prompt, seed, options) for seed, prompt in enumerate(PROMPTS)])
            right = sum(score(frames, prompt).passed for frames, prompt in zip(clips[path], PROMPTS, strict=True))
            report(f"demo, {path}", machine=runner.machine.name, right=int(right), of=len(PROMPTS))
    errors = np.square(clips["exact"].astype(np.float32) - clips["8-bit"]).mean((1, 2, 3, 4))
    psnr = 10 * np.log10(255**2 / errors)
    report("demo PSNR, 8-bit against exact", median=float(np.median(psnr)), worst=float(psnr.min()))


if __name__ == "__main__":
    main()
