"""The start-up cost of compiling and trying the kernels: python -m benchmarks.warm_up FOLDER

FOLDER comes from `benchmarks.checkpoints`. Two processes in turn each run a two-step job twice. The first starts with
no compiled kernel and no stored trial, and the second with what the first left. Allow a few minutes.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import report
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner


def two_jobs(folder: Path, scratch: str) -> tuple[float, float]:
    """The first job's seconds, and how much longer its denoising and decoding took than the second's."""
    runner, walls, computing = Runner(Settings(output_dir=scratch)), [], []
    for _ in range(2):
        start = time.perf_counter()
        # A new prompt each time, or its encoding would come from the cache.
        stages = runner.generate(Job(model=str(folder), prompt=f"a cat walks {start}", steps=2)).seconds
        walls.append(time.perf_counter() - start)
        computing.append(stages["denoise"] + stages["decode"])
    return walls[0], computing[0] - computing[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, spawn = parser.parse_args().folder, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        os.environ.update(REELWRIGHT_HOME=f"{scratch}/home", TRITON_CACHE_DIR=f"{scratch}/kernels")
        first_ever, _ = pool.submit(two_jobs, folder, scratch).result()
        report("first job, with nothing compiled", seconds=first_ever)
        later, warm_up = pool.submit(two_jobs, folder, scratch).result()
    report("warm-up, first run ever", seconds=first_ever - later + warm_up)
    report("warm-up, later runs", seconds=warm_up, first_job=later)


if __name__ == "__main__":
    main()
