"""A step of distilled Animate 2 at 832x480x81, resident, under a budget and in diffusers: python -m benchmarks.animate

The weights are random, and are made on the card. Each of our cases runs under the planner's plan for the real job.
With --tiny, a small model runs on the CPU under the plans for an H100.
"""

import argparse
import resource
import statistics
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from PIL import Image
from torch import Tensor

from benchmarks.timing import relative_error, report
from models.runtime import Sampling
from models.wan.block import build_block
from models.wan.conditioning.animate import AnimatedDistilled
from models.wan.conditioning.base import Conditioning, DrivingInputs
from models.wan.config import TransformerConfig
from models.wan.denoise import Denoiser
from models.wan.loading import load_stem
from models.wan.names import official_name
from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.job.settings import CardSettings, Settings
from reelwright.plan.describe import describe
from reelwright.plan.planner import Plan
from reelwright.render.budget import Budget
from reelwright.runner import Runner
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.memory.device import paced, release
from shared.memory.link import link_to
from shared.memory.plan import GIB
from shared.memory.store import BlockStore
from shared.memory.stream import BlockStream
from shared.monitor import Monitor
from shared.sampling.levels import noise_levels
from shared.sampling.phases import Step
from shared.weights.conversion import convert_block, converted_shapes
from shared.weights.precision import DTYPES
from tools.random_animate import empty_transformer, stream_arguments
from tools.random_model import random_tensor

REAL = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=40, in_channels=36, image_dim=1280)
TINY = TransformerConfig(dim=32, ffn_dim=32, heads=2, layers=40, in_channels=36, text_dim=32, image_dim=32)
CASES: dict[str, dict[str, Any]] = {"resident": {}, "--vram 11 --ram 26": {"vram": 11, "ram": 26}}
LEVELS = noise_levels("dpm++", 10, 5)
TIMED_STEPS = 2  # after the first, which also runs the driving stream
PROMPT_ROWS = 128


def weight(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """A random tensor that is the same whenever it is made, so that the two models need not share the card."""
    torch.manual_seed(zlib.crc32(official_name(name).encode()))
    return random_tensor(name, shape, torch.bfloat16, str(device))


@dataclass(frozen=True)
class RandomBlock:
    """See `shared.memory.store.BlockWeights`."""

    config: TransformerConfig
    name: str
    linears: torch.dtype

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        shapes = self.config.block_shapes(self.name)
        weights = {key: weight(f"{self.name}.{key}", shape, device) for key, shape in shapes.items()}
        if device.type == "meta":
            return converted_shapes(weights, self.linears, torch.bfloat16)
        return convert_block(weights, self.linears, torch.bfloat16, device)

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.load(device).items()}


class RandomWindow(Conditioning):
    """Random encodings of the images, the videos and both prompts."""

    clip: Tensor
    prefix: Tensor
    driving: DrivingInputs

    def __init__(self, config: TransformerConfig, frames: int, rows: int, columns: int) -> None:
        torch.manual_seed(0)
        self.shape = 16, frames, rows, columns
        self.channels = torch.randn(1, 20, frames + 1, rows, columns)
        self.prefix = self.channels[:, 4:, :1]
        self.texts = list(torch.randn(2, PROMPT_ROWS, config.text_dim))
        self.clip, driving_clip = torch.randn(2, 1, 257, config.image_dim or 0)
        latents = torch.randn(1, 36, frames, rows, columns)
        self.driving = DrivingInputs(latents, driving_clip, (frames, rows * columns // 4), AnimatedDistilled.bias)

    def model_input(self, latents: Tensor) -> Tensor:
        return torch.cat((latents, self.channels.to(latents)), 1)

    def denoiser(self) -> Denoiser:
        return Denoiser(self.shape, self.texts, self, Sampling(LEVELS, seed=0))


def plan_under(settings: Settings) -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "00.png")
        for frame in range(81):
            Image.new("RGB", (52, 30)).save(Path(folder, f"{frame:02}.png"))
        inputs = {"image": str(image), "driving_video": folder}
        job = Job.parse({"model": "wan2.2-animate2-14b-distilled", "prompt": "a cat", "size": "832x480"} | inputs)
        return Runner(settings).prepare(job).plan


def our_steps(
    config: TransformerConfig, store: BlockStore, window: RandomWindow, budget: Budget
) -> tuple[list[float], Tensor]:
    """The seconds of each step, and the first step's velocity."""
    plan = budget.plan
    device = store.link.device
    store.arrange(plan.memory.resident, plan.memory.pinned, Monitor(), plan.memory.pageable)
    stem = {name: weight(name, shape, device).cpu() for name, shape in config.stem_shapes().items()}
    release(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    execution = Execution(
        kernels=load_kernels(fused=device.type == "cuda"),
        attention=Attention(plan.backends.attention, print),
        chunk=plan.memory.chunk,
        between_blocks=paced(store.link, lambda: None),
        contexts={} if plan.memory.keeps_text_keys else None,
        driving_cache=plan.needs.driving_cache,
    )
    denoiser = window.denoiser()
    noise = denoiser.latents
    marks = []
    estimates = []

    def on_step(estimate: Tensor) -> None:
        estimates.append(estimate.cpu())  # waits for the card
        marks.append(time.perf_counter())

    build = partial(build_block, heads=config.heads)
    with budget.enforced(), closing(BlockStream(store.blocks, store.link, build)) as blocks:
        model = WanTransformer(config, load_stem(stem, config.stem_shapes(), device), blocks, torch.bfloat16)
        marks.append(time.perf_counter())
        denoiser.run(model, execution, [Step(index, 1.0, (), False) for index in range(1 + TIMED_STEPS)], on_step)
    return [stop - start for start, stop in pairwise(marks)], noise - estimates[0]


def time_ours(
    config: TransformerConfig, window: RandomWindow, plans: Mapping[str, Plan], device: torch.device
) -> tuple[float, Tensor]:
    """Reports each case. Returns the seconds of a resident step, and its velocity."""
    linears = DTYPES[plans["resident"].backends.precision]
    store = BlockStore([RandomBlock(config, name, linears) for name in config.block_names()], link_to(device))
    results: dict[str, tuple[float, Tensor]] = {}
    for case, plan in plans.items():
        budget = Budget(plan, device, Monitor())
        (first, *later), velocity = budget.retry_on_oom(partial(our_steps, config, store, window, budget))
        seconds = statistics.median(later)
        results[case] = seconds, velocity
        resident_seconds, resident_velocity = results["resident"]
        report(
            f"Animate 2 step, {case}",
            seconds=seconds,
            times_resident=seconds / resident_seconds,
            first_step_seconds=first,
            difference_from_resident=relative_error(velocity, resident_velocity),
            reserved_vram=torch.cuda.max_memory_reserved() / GIB if device.type == "cuda" else None,
            peak_ram=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GIB,
            ran_out_of_memory=budget.plan != plan,
            plan=describe(budget.plan).text(),
        )
    return results["resident"]


def random_peer(config: TransformerConfig, device: torch.device) -> Any:
    """diffusers' transformer with the same weights, in the dtypes that `from_pretrained` gives for bf16."""
    sizes = {"dim": config.dim, "ffn_dim": config.ffn_dim, "text_dim": config.text_dim, "num_heads": config.heads}
    peer = empty_transformer(config.image_dim or 0, **sizes)
    tensors = {name: weight(name, tensor.shape, device) for name, tensor in peer.state_dict().items()}
    for name in tensors:
        if set(name.split(".")) & set(peer._keep_in_fp32_modules):
            tensors[name] = tensors[name].float()
    peer.load_state_dict(tensors, assign=True)
    return peer.eval().requires_grad_(False)


def time_peer(config: TransformerConfig, window: RandomWindow, device: torch.device) -> tuple[float, Tensor]:
    """The seconds of diffusers' step with its cache filled, and its velocity. Its FlexAttention must be compiled."""
    peer = random_peer(config, device)
    _, frames, rows, columns = window.shape
    driving_grid = torch.tensor([[frames, rows // 2, columns // 2]])
    timestep = torch.tensor(LEVELS.timesteps[:1], device=device)
    call = partial(peer, timestep=timestep, kv_cache=WanAnimate2KVCache(config.layers))

    def stream(*inputs: Tensor) -> dict[str, Any]:
        return stream_arguments(*(tensor.to(device, torch.bfloat16) for tensor in inputs))

    text, driving_text = window.texts
    driving = stream(window.driving.latents, driving_text, window.driving.clip)
    call(**driving, kv_cache_mode="extract", offset_grid_sizes=driving_grid)
    peer.compile_repeated_blocks()
    generated = stream(window.model_input(window.denoiser().state()["noisy"]), text, window.clip)
    buffers = {"origin_len": 4 * frames - 3, "origin_area": [8 * rows, 8 * columns]}
    step = partial(call, **generated, **buffers, kv_cache_mode="cached", reference_grid_sizes=driving_grid)
    blocks = peer.blocks
    peer.blocks = blocks[:2]  # all share their compiled code, so these warm it up
    step().sample[0].cpu()
    peer.blocks = blocks
    start = time.perf_counter()
    velocity = step().sample[0][:, 1:].cpu()
    return time.perf_counter() - start, velocity


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    if parser.parse_args().tiny:
        torch.compiler.set_stance("force_eager")
        config, shape, device = TINY, (2, 4, 4), torch.device("cpu")
        plans = {case: plan_under(CardSettings(card="h100", **limits)) for case, limits in CASES.items()}
    else:
        config, shape, device = REAL, (21, 60, 104), torch.device("cuda", 0)
        plans = {case: plan_under(Settings(**limits)) for case, limits in CASES.items()}

    window = RandomWindow(config, *shape)
    seconds, velocity = time_ours(config, window, plans, device)
    release(device)
    peer_seconds, expected = time_peer(config, window, device)
    report(
        "Animate 2 step, diffusers with compiled blocks",
        seconds=peer_seconds,
        speedup_of_resident=peer_seconds / seconds,
        difference=relative_error(velocity, expected),  # ours has the distilled model's bias, and 8 bits
    )


if __name__ == "__main__":
    main()
