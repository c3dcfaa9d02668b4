"""Times the job that most users run, twice for each case: python -m benchmarks.two_experts FOLDER [CASE...]

It is I2V-A14B at 832x480x81, in 4 steps with a LoRA pair, under --vram 11 --ram 26.
The second job has another prompt, as in a batch. With DISABLE_MMA_V3=1, a Hopper card takes the RTX path.
FOLDER comes from `benchmarks.checkpoints`, at either size, and gives the text encoder, tokenizer and VAE. The experts
and the LoRAs take up to 31 GB beside it while this runs. Linux only. Nothing else may use the card meanwhile.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import av
import psutil
from PIL import Image
from safetensors.torch import save_file

from benchmarks.budgets import evict, watching_memory
from benchmarks.timing import report
from models.wan.config import TransformerConfig
from models.wan.runtime import import_libraries
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.describe import describe
from reelwright.render.imports import import_pipeline
from reelwright.runner import Runner
from shared.memory import system
from shared.memory.pinning import pinned_memory
from shared.memory.plan import GIB
from shared.monitor import Monitor
from tools.random_weights import random_lora, random_rotated_int8, random_scaled_fp8

CONFIG = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=40, in_channels=36)
RANK = 64
SAMPLING = {"size": "832x480", "frames": 81, "steps": 4, "guidance": 1, "guidance_low": 1, "shift": 5, "seed": 1}
WRITERS = {"fp8": random_scaled_fp8, "int8": random_rotated_int8}
WINDOWS_PC = system.Host("windows", total_ram=32 * 10**9, free_ram=26 * GIB)


@dataclass(frozen=True)
class Case:
    files: str
    precision: str
    host: system.Host | None = None
    evicts: bool = False  # no page of a model's file stays cached from one stage or step to the next


CASES = {
    "fp8": Case("fp8", "fp8"),
    "windows": Case("int8", "int8", host=WINDOWS_PC),
    "windows-evicted": Case("int8", "int8", host=WINDOWS_PC, evicts=True),
}


def write_files(work: Path, encoders: Path, files: str, config: TransformerConfig, device: str) -> None:
    write_expert = partial(save_file, WRITERS[files](config.shapes(), device))
    with ThreadPoolExecutor() as threads:  # two files, since a link would share its cached pages
        list(threads.map(write_expert, [work / "high.safetensors", work / "low.safetensors"]))
    for expert in ("high", "low"):
        save_file(random_lora(config.shapes(), RANK, device), work / f"lora_{expert}_noise.safetensors")
    Image.radial_gradient("L").resize((832, 480)).save(work / "start.png")
    sources = {part: str(encoders / part) for part in ("text_encoder", "tokenizer", "vae")}
    sources |= {"transformer": "high.safetensors", "transformer_low": "low.safetensors"}
    definition = {"version": 1, "base": "wan2.2-i2v-a14b", "sources": sources}
    (work / "model.json").write_text(json.dumps(definition), encoding="utf-8")


def main_job(work: Path, prompt: str, precision: str) -> Job:
    loras = [str(work / f"lora_{expert}_noise.safetensors") for expert in ("high", "low")]
    inputs = {"model": str(work / "model.json"), "prompt": prompt, "image": str(work / "start.png"), "loras": loras}
    return Job.parse(inputs | SAMPLING | {"attention": "int8", "precision": precision})


def evicting(files: list[Path]) -> Callable[[str, int, int], None]:
    """A progress callback that evicts the files at the start of each stage and after each step."""
    seen = set()

    def on_progress(stage: str, done: int, total: int) -> None:
        if (moment := (stage, done if stage == "denoise" else 0)) not in seen:
            seen.add(moment)
            evict(files)

    evict(files)
    return on_progress


def run_case(name: str, work: Path, encoders: Path) -> None:
    case, process = CASES[name], psutil.Process()
    if host := case.host:
        system.read_host = lambda: host
    files = [*work.glob("*.safetensors"), *encoders.glob("*/*.safetensors")] if case.evicts else []
    with watching_memory() as peaks:
        runner = Runner(Settings(output_dir=str(work / "outputs"), vram=11, ram=26))
        for turn in ("first", "second"):
            monitor = Monitor(evicting(files))
            start, read_before = time.perf_counter(), process.io_counters().read_bytes
            task = runner.prepare(main_job(work, f"a cat walks, {name}, {turn}", case.precision))
            result = runner.run(task, monitor)
            whole = time.perf_counter() - start
            with av.open(str(result.output)) as file:
                video = file.streams.video[0]
                made = f"{video.width}x{video.height}x{video.frames}"
            report(
                f"two experts, {name}, {turn} job",
                made=made,
                total_seconds=whole,
                seconds={stage: round(taken, 1) for stage, taken in result.seconds.items()},
                read_gb=(process.io_counters().read_bytes - read_before) / 1e9,
                vram=peaks["vram"] / GIB,
                ram=peaks["ram"] / GIB,
                pinned_gb=pinned_memory.peak_bytes / 1e9,
                plan=describe(task.plan).text(),
                notices=result.notices,
            )


def in_a_process(work: Callable[..., None], *arguments: Any) -> None:
    """Runs `work` in a forked process, so that its memory does not count towards another case's."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    import_pipeline()  # once, for all the forked processes
    import_libraries()
    for files in dict.fromkeys(CASES[name].files for name in arguments.cases):
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            in_a_process(write_files, Path(work), folder, files, CONFIG, "cuda")
            for name in arguments.cases:
                if CASES[name].files == files:
                    in_a_process(run_case, name, Path(work), folder)


if __name__ == "__main__":
    main()
