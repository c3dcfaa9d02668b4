"""A whole job at each quality beside diffusers' pipeline: python -m benchmarks.qualities FOLDER [STEPS]

FOLDER comes from `benchmarks.checkpoints 1.3b`. Each side first runs two steps, which loads and compiles. Our time
includes writing the video, and theirs does not. Random weights say nothing of quality, or of a real video's density.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline

from benchmarks.timing import report
from reelwright import Job
from reelwright.job.options import ResolvedJob
from reelwright.job.settings import Settings
from reelwright.job.values import QUALITIES
from reelwright.runner import Runner
from shared.memory.device import release


def peer_seconds(folder: Path, job: ResolvedJob, device: str) -> float:
    """Times the job in diffusers' pipeline, set up as its documentation says: bf16, with the VAE in fp32."""
    vae = AutoencoderKLWan.from_pretrained(folder / "vae", torch_dtype=torch.float32)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=job.shift)
    peer: Any = WanPipeline.from_pretrained(folder, vae=vae, scheduler=scheduler, torch_dtype=torch.bfloat16).to(device)
    peer.set_progress_bar_config(disable=True)
    options = {"height": job.height, "width": job.width, "guidance_scale": job.guidance}
    peer(job.prompt, job.negative_prompt, num_frames=5, num_inference_steps=2, **options)
    start = time.perf_counter()
    peer(job.prompt, job.negative_prompt, num_frames=job.frames, num_inference_steps=job.steps, **options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int, nargs="?", help="the model's own if not given; turbo needs 10")
    arguments = parser.parse_args()
    given = {"model": str(arguments.folder), "steps": arguments.steps, "seed": 1}
    with tempfile.TemporaryDirectory() as outputs:
        runner = Runner(Settings(output_dir=outputs))
        job, device = runner.prepare(Job.parse(given | {"prompt": "a cat walks"})).job, runner.machine.device
        peer = peer_seconds(arguments.folder, job, device)
        release(torch.device(device))
        report(
            "job, diffusers", size=f"{job.size}x{job.frames}", steps=job.steps, card=runner.machine.name, seconds=peer
        )
        for quality in QUALITIES:
            # A new prompt each time, or its encoding would come from the cache.
            options = given | {"quality": quality, "prompt": f"a cat walks {quality} {time.time()}"}
            sparse = runner.prepare(Job.parse(options)).plan.backends.sparse
            warm_up = {"prompt": "a cat", "steps": 2} | ({"attention": sparse, "dense_steps": 1} if sparse else {})
            runner.generate(Job.parse(options | warm_up))
            result = runner.generate(Job.parse(options))
            report(
                f"job, {quality}",
                seconds=result.seconds["total"],
                speedup=peer / result.seconds["total"],
                attention=result.attention,
                density=result.density,
                skipped_steps=len(result.skipped_steps),
                stages={stage: round(taken, 2) for stage, taken in result.seconds.items()},
                notices=result.notices,
            )


if __name__ == "__main__":
    main()
