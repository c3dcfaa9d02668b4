"""Denoising with CUDA graphs off, on and auto, capture included: python -m benchmarks.graphs FOLDER

FOLDER is the 1.3B model from `benchmarks.checkpoints`.
"""

import statistics
import sys
import tempfile
from dataclasses import replace

from benchmarks.timing import report
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner


def main(folder: str) -> None:
    cases = [
        ("demo", "128x128", 17, 20),
        (folder, "256x256", 5, 20),
        (folder, "256x256", 5, 4),
        (folder, "512x512", 17, 4),
    ]
    with tempfile.TemporaryDirectory() as outputs:
        runner = Runner(Settings(output_dir=outputs))
        for model, size, frames, steps in cases:
            job = Job(model=model, prompt="a red circle moving left", size=size, frames=frames, steps=steps, seed=1)
            runner.generate(job.model_copy(update={"steps": 1}))
            times: dict[str, list[float]] = {"off": [], "on": [], "auto": []}
            for graphs in [*times] * 3:
                runner.machine = replace(runner.machine, graphs=graphs)
                times[graphs].append(runner.generate(job).seconds["denoise"])
            medians = {graphs: statistics.median(taken) for graphs, taken in times.items()}
            recorded = runner.prepare(job).plan.needs.graphs
            report(f"{model} {size}x{frames}, {steps} steps", **medians, auto_records=recorded)


if __name__ == "__main__":
    main(sys.argv[1])
