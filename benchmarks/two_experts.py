"""A 4-step I2V-A14B job with a LoRA pair under --vram 8 --ram 24: python -m benchmarks.two_experts FOLDER

FOLDER comes from `benchmarks.checkpoints`, at either size, and lends its text encoder, tokenizer and VAE. The fp8
experts and the LoRAs take 16 GB beside it while this runs. Linux only. Nothing else may use the card meanwhile.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.torch import save_file

from benchmarks.budgets import watching_memory
from benchmarks.timing import report
from models.wan.config import TransformerConfig
from reelwright import Job
from reelwright.runner import Runner
from reelwright.settings import Settings
from shared.memory.plan import GIB
from shared.monitor import Monitor
from tools.random_weights import random_lora, random_scaled_fp8

CONFIG = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=40, in_channels=36)
RANK = 64
BUDGET: dict[str, Any] = {"vram": 8, "ram": 24}


def write_files(work: Path, encoders: Path, config: TransformerConfig, device: str) -> None:
    save_file(random_scaled_fp8(config.shapes(), device), work / "high.safetensors")
    (work / "low.safetensors").hardlink_to(work / "high.safetensors")
    for expert in ("high", "low"):
        save_file(random_lora(config.shapes(), RANK, device), work / f"lora_{expert}_noise.safetensors")
    Image.radial_gradient("L").resize((832, 480)).save(work / "start.png")
    sources = {part: str(encoders.absolute() / part) for part in ("text_encoder", "tokenizer", "vae")}
    sources |= {"transformer": "high.safetensors", "transformer_low": "low.safetensors"}
    definition = {"version": 1, "base": "wan2.2-i2v-a14b", "sources": sources}
    (work / "model.json").write_text(json.dumps(definition), encoding="utf-8")


def run_job(work: Path, size: str = "832x480", frames: int = 81) -> None:
    loras = [str(work / f"lora_{expert}_noise.safetensors") for expert in ("high", "low")]
    inputs = {"model": str(work / "model.json"), "prompt": "a cat walks", "image": str(work / "start.png")}
    sampling = {"size": size, "frames": frames, "steps": 4, "guidance": 1, "guidance_low": 1, "shift": 5, "seed": 1}
    job, marks, start = Job.parse(inputs | sampling | {"loras": loras}), {}, time.perf_counter()

    def on_progress(stage: str, done: int, total: int) -> None:
        if stage == "denoise":
            marks.setdefault(done, round(time.perf_counter() - start, 1))

    with watching_memory() as peaks:
        runner = Runner(Settings(output_dir=str(work / "outputs"), **BUDGET))
        task = runner.prepare(job)
        result = runner.run(task, Monitor(on_progress))
    report(
        "two experts with a LoRA pair",
        total_seconds=time.perf_counter() - start,
        steps_done_at=marks,
        vram=peaks["vram"] / GIB,
        ram=peaks["ram"] / GIB,
        within_budget=all(peaks[kind] <= limit * GIB for kind, limit in BUDGET.items()),
        plan=task.plan.describe(),
        seconds={stage: round(taken, 1) for stage, taken in result.seconds.items()},
        notices=result.notices,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        # In a process of its own, so that nothing of it counts as the job's memory.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_files, (Path(work), folder, CONFIG, "cuda"))
        run_job(Path(work))


if __name__ == "__main__":
    main()
