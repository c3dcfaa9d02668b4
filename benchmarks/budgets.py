"""Whole jobs under memory budgets, each in a process of its own: python -m benchmarks.budgets FOLDER [CASE...]

FOLDER comes from `benchmarks.checkpoints`. Linux only. Nothing else may use the card meanwhile.
"""

import argparse
import ctypes
import mmap
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import pynvml
import torch

from benchmarks.timing import anonymous_ram, report, seconds
from models.wan.runtime import import_libraries
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render.imports import import_pipeline
from reelwright.runner import Runner
from shared.folders import data_folder
from shared.memory.plan import GIB
from shared.monitor import Monitor

CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "resident": ({}, {}),
    "vram4": ({}, {"vram": 4}),
    "vram4-exact": ({"quality": "exact"}, {"vram": 4}),
    "720p-vram6": ({"size": "1280x720"}, {"vram": 6}),
    "vram4-ram12": ({"steps": 4}, {"vram": 4, "ram": 12}),  # the last two steps find nothing in the page cache
    "ours-under-mmgp": ({}, {"offload": "mmgp"}),
}
PEER = "diffusers-under-mmgp"


@contextmanager
def watching_memory() -> Iterator[dict[str, int]]:
    """Samples peak VRAM (from NVML) and this process's peak anonymous RAM, pinned included, into the yielded dict."""
    pynvml.nvmlInit()
    card, peaks, done = pynvml.nvmlDeviceGetHandleByIndex(0), {"vram": 0, "ram": 0}, threading.Event()
    idle = pynvml.nvmlDeviceGetMemoryInfo(card).used

    def watch() -> None:
        while not done.wait(0.01):
            peaks["ram"] = max(peaks["ram"], anonymous_ram())
            peaks["vram"] = max(peaks["vram"], pynvml.nvmlDeviceGetMemoryInfo(card).used - idle)

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    done.set()


def evict(files: Iterable[Path]) -> None:
    """Drops the files' pages from this process's mappings, and then from the system's cache."""
    names = {str(file.resolve()) for file in files}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.split(maxsplit=5)[-1] in names:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for name in names:
        with Path(name).open("rb") as file:
            os.fsync(file.fileno())  # a page that is still to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_job(folder: Path, case: str) -> None:
    changes, settings = CASES[case]
    job = Job(
        **{"model": str(folder), "prompt": f"a cat walks {case}", "size": "832x480", "steps": 2, "seed": 1} | changes
    )
    marks, reserved = [], {}

    def on_progress(stage: str, done: int, total: int) -> None:
        reserved[stage] = round(torch.cuda.max_memory_reserved() / GIB, 2)
        if stage == "denoise":
            marks.append(time.perf_counter())
            if "ram" in settings and done >= 2:
                evict((data_folder() / "cache" / "blocks").iterdir())

    with watching_memory() as peaks, tempfile.TemporaryDirectory() as outputs:
        runner = Runner(Settings(output_dir=outputs, **settings))
        task = runner.prepare(job)
        result = runner.run(task, Monitor(on_progress))
    memory = task.plan.memory
    report(
        case,
        attention=result.attention,
        step_seconds=[round(stop - start, 3) for start, stop in pairwise(marks)],
        vram=peaks["vram"] / GIB,
        predicted_vram=memory.vram / GIB,
        ram=peaks["ram"] / GIB,
        predicted_ram=memory.ram / GIB,
        reserved_by_stage=reserved,
        plan=[memory.resident, memory.pinned, memory.mapped, memory.chunk, memory.together, memory.strips],
        seconds={stage: round(taken, 1) for stage, taken in result.seconds.items()},
        notices=result.notices,
    )


def run_peer(folder: Path) -> None:
    from diffusers import WanTransformer3DModel
    from mmgp import offload, profile_type

    from benchmarks.forward import for_peer, inputs

    peer = WanTransformer3DModel.from_pretrained(folder / "transformer", torch_dtype=torch.bfloat16)
    offload.profile({"transformer": peer}, profile_type(4), 0, quantizeTransformer=False)
    with torch.no_grad():
        taken = seconds(partial(peer, *for_peer(*inputs())), 2)
    report(PEER, step_seconds=2 * taken, allocated=torch.cuda.max_memory_allocated() / GIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, PEER])
    arguments = parser.parse_args()
    import_pipeline()
    import_libraries()  # once, for all the forked processes
    failed = []
    for case in arguments.cases:
        work = partial(run_peer, arguments.folder) if case == PEER else partial(run_job, arguments.folder, case)
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        if process.exitcode:
            failed.append(case)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
