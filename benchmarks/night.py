"""Times a night's work: python -m benchmarks.night FOLDER RELEASE [--evicted-jobs N] [--wait-for FILE] [--tiny]

The job is that of `benchmarks.two_experts`, from scaled-fp8 files, with one photo and prompts that are not cached.

1. In a batch of six, with the models loaded and the photo encoded.
2. As a single command, against the same command in RELEASE, the source tree of an earlier version.
   The two take turns, three times each. Its frames are compared with those that the batch made of the same job.
3. In a batch again, with the pages of all the files evicted before each job, as on a PC with 32 GB.

Both versions first run the job once, so that trials, compiling and the accuracy check are not timed.
FOLDER gets 41 GB of random weights, which a later run uses again. `--tiny` checks this script on a CPU.
Linux only. Nothing else may use the card after that warm-up. `--wait-for` pauses there until a file exists.
"""

import argparse
import json
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from benchmarks.budgets import evict, watching_memory
from benchmarks.checkpoints import UMT5_XXL
from benchmarks.timing import report
from benchmarks.two_experts import CONFIG, main_job, write_files
from reelwright import Job
from reelwright.batch.history import History
from reelwright.batch.prepare import prepare_batch
from reelwright.batch.read import BatchItem
from reelwright.batch.stand_ins import StandIns
from reelwright.cli.batch_run import BatchRun
from reelwright.job.settings import Settings
from reelwright.result import Result
from reelwright.runner import Pending, Runner
from shared.memory.plan import GIB
from tools import random_model

CHECKOUT = Path(__file__).parents[1]
PROMPTS = [f"a {animal} {place}" for animal in ("cat", "dog") for place in ("walks", "runs", "on the beach")]
ALONE = 3  # the prompt that is also run as a single command
COMMAND_RUNS = 3  # of each version
BACKENDS = {"attention": "int8", "precision": "fp8"}
DEMO_JOB = {"model": "demo", "prompt": "a red circle", "steps": 1, "frames": 5, **BACKENDS}
# Runs each line of its input as a command, so that the imports are paid for once.
COMMAND_LOOP = """
import contextlib, json, sys
from reelwright.cli.main import commands
for line in sys.stdin:
    with contextlib.suppress(SystemExit):
        commands(json.loads(line))
"""


@dataclass(frozen=True)
class Setup:
    """Where the files are, and the job and the settings that both versions get."""

    folder: Path
    scratch: Path
    tiny: bool

    @property
    def settings(self) -> dict[str, Any]:
        budget = {"device": "cpu"} if self.tiny else {"vram": 11, "ram": 26}
        return {"output_dir": str(self.scratch / "outputs"), **budget}

    def job(self, prompt: str, **changes: Any) -> dict[str, Any]:
        """The job with a prompt that no cache has. Its last word is new, and so is always the same, unknown, token."""
        job = main_job(self.folder, f"{prompt} {secrets.token_hex(4)}", BACKENDS["precision"]).given()
        return job | ({"size": "64x32", "frames": 5} if self.tiny else {}) | changes

    def arguments(self, job: dict[str, Any]) -> list[str]:
        """The command line that makes the job."""
        preset = self.scratch / f"{secrets.token_hex(4)}.json"
        preset.write_text(json.dumps(job), encoding="utf-8")
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in self.settings.items()]
        return ["generate", "--preset", str(preset), "--json", *flags]

    def environment(self, version: str) -> dict[str, str]:
        return os.environ | {"REELWRIGHT_HOME": str(self.folder / f"home-{version}")}


class EvictingRunner(Runner):
    """A runner that evicts `files` before each job."""

    files: Sequence[Path] = ()
    evicting_seconds = 0.0

    def start(self, *arguments: Any, **keywords: Any) -> Pending:
        if self.files:
            start = time.perf_counter()
            evict(self.files)
            self.evicting_seconds += time.perf_counter() - start
        return super().start(*arguments, **keywords)


def write_encoders(setup: Setup) -> None:
    small = {"vocab_size": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4} if setup.tiny else {}
    device = "cpu" if setup.tiny else "cuda"
    random_model.write_text_encoder(setup.folder / "text_encoder", torch.bfloat16, device, **UMT5_XXL | small)
    random_model.write_tokenizer(setup.folder / "tokenizer")
    random_model.write_vae(setup.folder / "vae", **{"base_dim": 8, "num_res_blocks": 1} if setup.tiny else {})


def write_experts(setup: Setup) -> None:
    config = replace(CONFIG, dim=128, ffn_dim=256, heads=1) if setup.tiny else CONFIG
    write_files(setup.folder, setup.folder, "fp8", config, "cpu" if setup.tiny else "cuda")


def start_writing(setup: Setup) -> list[BaseProcess]:
    """Starts the processes that write the weights, unless an earlier run has finished them."""
    if (setup.folder / "complete").exists():
        return []
    fork = multiprocessing.get_context("fork")
    writers: list[BaseProcess] = [
        fork.Process(target=write, args=(setup,)) for write in (write_encoders, write_experts)
    ]
    for writer in writers:
        writer.start()
    return writers


def warm_up(setup: Setup, release: Path) -> EvictingRunner:
    """Writes the files and runs the job once in both versions. Their kernels are tried while the files are written."""
    start = time.perf_counter()
    loop = [sys.executable, "-c", COMMAND_LOOP]
    environment = setup.environment("release")
    with subprocess.Popen(loop, cwd=release, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def run_in_both(job: dict[str, Any]) -> None:
            assert peer.stdin
            os.write(peer.stdin.fileno(), f"{json.dumps(setup.arguments(job))}\n".encode())
            runner.generate(Job.parse(job))

        writers = start_writing(setup)
        runner = EvictingRunner(Settings(**setup.settings))
        run_in_both(DEMO_JOB)
        for writer in writers:
            writer.join()
            if writer.exitcode:
                raise SystemExit("The weights could not be written.")
        (setup.folder / "complete").touch()
        report("night, files ready", seconds=time.perf_counter() - start)
        run_in_both(setup.job(PROMPTS[0], steps=2))  # one step on each expert
        if [json.loads(line)["status"] for line in peer.communicate()[0].splitlines()][-1:] != ["done"]:
            raise SystemExit("The release could not run the job.")
    os.sync()
    report("night, warmed up", seconds=time.perf_counter() - start)
    return runner


def time_command(setup: Setup, version: str, tree: Path) -> tuple[float, Path]:
    """The seconds that the job takes as a command, from its start to its exit, and its video."""
    command = [sys.executable, "wgp.py", *setup.arguments(setup.job(PROMPTS[ALONE]))]
    start = time.perf_counter()
    ended = subprocess.run(command, cwd=tree, env=setup.environment(version), stdout=subprocess.PIPE, check=True)
    whole = time.perf_counter() - start
    result = json.loads(ended.stdout)
    report(f"night, one command, {version}", whole=whole, seconds=result["seconds"], notices=result["notices"])
    return whole, Path(result["output"])


def time_commands(setup: Setup, release: Path) -> Path:
    """Times the command in both versions, in turns, and reports the ratio of the medians. Returns our last video."""
    peer_times, own_times = [], []
    for _ in range(COMMAND_RUNS):
        peer_times.append(time_command(setup, "release", release)[0])
        seconds, video = time_command(setup, "ours", CHECKOUT)
        own_times.append(seconds)
    own, peer = statistics.median(own_times), statistics.median(peer_times)
    report("night, one command", ours=own, release=peer, ratio=own / peer)
    return video


def time_batch(setup: Setup, runner: Runner, name: str, prompts: Sequence[str]) -> list[Result]:
    """Runs the prompts as the `batch` command does, and reports how often a video came."""
    results: list[Result] = []
    times: list[float] = []

    def on_result(result: Result) -> None:
        times.append(time.perf_counter())
        results.append(result)
        stages = {stage: round(taken, 2) for stage, taken in result.seconds.items()}
        report(f"night, {name}, job {len(results)}", seconds=stages, error=result.error)

    history = History()
    entries = [BatchItem("", Job.parse(setup.job(prompt))) for prompt in prompts]
    with StandIns() as stand_ins:
        jobs = prepare_batch(runner, entries, stand_ins, history)
    start = time.perf_counter()
    BatchRun(runner, jobs, history, None, on_result).run()

    denoising = statistics.mean(result.seconds["denoise"] for result in results)
    every = statistics.mean(later - earlier for earlier, later in pairwise(times))
    report(
        f"night, {name}",
        jobs=len(results),
        a_video_every=every,
        denoising=denoising,
        ratio=every / denoising,
        ratio_with_start_and_end=(times[-1] - start) / len(results) / denoising,  # encoding, and the last write
        peak_vram_gib=max(result.peak_vram or 0 for result in results) / GIB,
        plan=results[-1].plan,
    )
    return results


def compare_frames(alone: Path, in_batch: Path) -> None:
    def frames(path: Path) -> np.ndarray:
        with av.open(str(path)) as file:
            return np.stack([frame.to_ndarray() for frame in file.decode(video=0)]).astype(np.int16)

    difference = np.abs(frames(alone) - frames(in_batch))
    report("night, frames against alone", same=not difference.any(), mean_difference=float(difference.mean()))


def measure(setup: Setup, release: Path, runner: EvictingRunner, evicted_jobs: int) -> None:
    in_batch = time_batch(setup, runner, "batch", PROMPTS)[ALONE].output
    assert in_batch

    alone = time_commands(setup, release)
    compare_frames(alone, in_batch)

    if evicted_jobs:
        runner.files = [*setup.folder.glob("*.safetensors"), *setup.folder.glob("*/*.safetensors")]
        evict(runner.files)  # the first eviction is slow
        with nullcontext({"ram": 0}) if setup.tiny else watching_memory() as peaks:
            time_batch(setup, runner, "evicted batch", PROMPTS[:evicted_jobs])
        report("night, evicted batch", of_which_evicting=runner.evicting_seconds, peak_ram_gib=peaks["ram"] / GIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("release", type=Path)
    parser.add_argument("--evicted-jobs", type=int, choices=[0, *range(2, len(PROMPTS) + 1)], default=3)
    parser.add_argument("--wait-for", type=Path, metavar="FILE")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.release / "wgp.py").is_file():
        parser.error(f'"{arguments.release}" is not a source tree of Reelwright.')
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(arguments.folder.absolute(), Path(scratch), arguments.tiny)
        os.environ.update(setup.environment("ours"))
        runner = warm_up(setup, arguments.release)
        while arguments.wait_for and not arguments.wait_for.exists():
            time.sleep(0.2)
        measure(setup, arguments.release, runner, arguments.evicted_jobs)


if __name__ == "__main__":
    main()
