"""MiniMax H3 with random weights: python -m benchmarks.h3 [pass] [modes] [job]

pass   One pass at 864x480x124, beside diffusers.
modes  One pass at 1344x768x124 with dense attention, and with each sparse mode.
job    A whole job on ComfyUI's set of files at full size, within --vram 8 --ram 26. It writes 43 GB. Linux only.

The first two run 50 blocks, which are two distinct ones in turn. --tiny runs everything small, on the CPU.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import nn

from benchmarks.timing import relative_error, report, timed
from models.h3.family import LICENCE, H3Spec
from models.h3.lengths import SPEAKERS, audio_latents, grid_of
from models.h3.modulation import times_at
from models.h3.runtime import H3Runtime
from models.h3.sequence import Latents, Layout, Prompt, patchify
from models.h3.transformer import Sparse
from models.h3.transformer_files import read_config
from models.h3.veda_files import PART as PREDICTOR
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render.disk_caches import block_cache
from reelwright.runner import Runner
from shared.attention.router import Attention
from shared.attention.sparse.sparsity import Sparsity
from shared.execution import Execution
from shared.folders import DEFAULTS
from shared.kernels.select import load_kernels
from shared.memory.plan import GIB
from shared.monitor import Monitor
from shared.weights.precision import DTYPES, Precision
from tools.random_h3 import TINY_TRANSFORMER
from tools.random_h3_comfy import write_comfy_set
from tools.random_model import write_transformer
from tools.random_veda import write_predictor

PATHS = {"fast": ("fp8", "int8"), "fast without FP8": ("int8", "int8"), "exact": ("bf16", "sdpa")}
TIMES = times_at(video_sigma=0.9, audio_sigma=0.7)
DISTINCT_BLOCKS = 2


@dataclass(frozen=True)
class Scale:
    """The sizes to measure at."""

    device: str = "cuda"
    blocks: int = 50
    text_rows: int = 500
    frames: int = 124
    small: tuple[int, int] = 864, 480
    large: tuple[int, int] = 1344, 768

    @property
    def is_real(self) -> bool:
        return self.device == "cuda"

    def name(self, size: tuple[int, int]) -> str:
        return f"{size[0]}x{size[1]}x{self.frames}"


TINY = Scale("cpu", blocks=4, text_rows=9, frames=56, small=(64, 32), large=(128, 96))


class Clip:
    """The random inputs of one pass, and the transformer that takes them."""

    def __init__(self, folder: Path, scale: Scale, size: tuple[int, int]) -> None:
        self.scale = scale
        self.device = torch.device(scale.device)
        self.path = folder / "transformer"
        if not self.path.exists():
            sizes = ({} if scale.is_real else TINY_TRANSFORMER) | {"num_layers": DISTINCT_BLOCKS}
            with torch.device("meta"):
                model = MiniMaxH3Transformer3DModel(**sizes)
            write_transformer(self.path, model, torch.bfloat16, scale.device)
        self.config = config = read_config(self.path)
        width, height = size
        self.layout = layout = Layout(
            scale.text_rows, (), audio_latents(scale.frames), grid_of(scale.frames, height, width)
        )
        noise = partial(torch.randn, device=self.device)
        self.latents = Latents(
            noise(config.video_channels, layout.grid[0], height // 16, width // 16),
            noise(SPEAKERS, layout.audio_length, config.audio_channels),
        )
        self.prompt = Prompt(noise(layout.text, config.text_dim), torch.zeros(layout.text, dtype=torch.bool))

    def diffusers_pass(self) -> Callable[[], Any]:
        peer = MiniMaxH3Transformer3DModel.from_pretrained(self.path, torch_dtype=torch.bfloat16).to(self.device)
        peer.transformer_blocks = nn.ModuleList(islice(cycle(peer.transformer_blocks), self.scale.blocks))
        layout, rows = self.layout, torch.arange(len(self.layout))
        groups = layout.groups(self.prompt.is_picture)
        times, time_of_group = torch.tensor(TIMES[:3]).unique(return_inverse=True)
        inputs = (
            *(x[None] for x in (patchify(self.latents.video), self.latents.audio.flatten(0, 1), self.prompt.rows)),
            *(times, time_of_group[groups], groups, layout.positions()),
            *(rows[layout.video_rows], rows[layout.audio_rows], rows[: layout.text]),
        )
        return partial(peer, *(x.to(self.device) for x in inputs), return_dict=False)

    def our_pass(self, precision: str, attention: str, files: dict[str, Path] | None = None) -> Callable[..., Latents]:
        """A function of the number of blocks to run, and of the sparse attention if there is one."""
        kernels = load_kernels(fused=self.scale.is_real)
        types = Precision(DTYPES[precision], torch.bfloat16)
        loaded = H3Runtime(self.config, files or {}).open_transformer(
            self.path, types, self.device, block_cache(), kernels
        )
        blocks = [loaded.block(index, self.device) for index in range(DISTINCT_BLOCKS)]
        model = loaded.with_blocks(blocks)
        context = model.context(self.layout, self.prompt)
        (modulation,) = model.once.modulations([TIMES])
        modulation = modulation._replace(blocks=modulation.blocks.repeat(self.scale.blocks // DISTINCT_BLOCKS, 1, 1, 1))
        run = Execution(kernels, Attention(attention))

        def predict(count: int, sparse: Sparse | None = None) -> Latents:
            model.blocks = islice(cycle(blocks), count)
            return model.predict(self.latents, context, modulation, run, sparse)

        return predict


def time_pass(folder: Path, scale: Scale) -> None:
    clip = Clip(folder, scale, scale.small)
    what = f"pass at {scale.name(scale.small)}"
    peer_seconds, (expected, _) = timed(clip.diffusers_pass(), 1)
    report(f"{what}, diffusers", blocks=scale.blocks, seconds=peer_seconds)
    for path, (precision, attention) in PATHS.items():
        taken, velocity = timed(partial(clip.our_pass(precision, attention), scale.blocks), 1)
        difference = relative_error(patchify(velocity.video), expected[0])
        report(f"{what}, {path}", seconds=taken, speedup=peer_seconds / taken, difference=difference)


def time_modes(folder: Path, scale: Scale) -> None:
    clip = Clip(folder, scale, scale.large)
    config, layout = clip.config, clip.layout
    predictor = write_predictor(folder / "veda.safetensors", scale.blocks, config.heads, device=scale.device)
    runtime = H3Runtime(config, {PREDICTOR: predictor})
    predict = clip.our_pass(*PATHS["fast"])
    dense_seconds = _one_pass(predict, scale)
    what = f"pass at {scale.name(scale.large)}"
    report(f"{what}, dense", blocks=scale.blocks, seconds=dense_seconds)
    for mode in ("sol", "veda"):
        defaults = H3Spec(replace(config, layers=scale.blocks)).sparse_defaults(mode)
        method = runtime.load_sparse(Sparsity(mode, defaults.density), layout, clip.device)
        taken = _one_pass(partial(predict, sparse=Sparse(method, defaults.dense_layers)), scale)
        computed, total = method.tally.tolist()
        report(f"{what}, {mode}", seconds=taken, speedup=dense_seconds / taken, density=computed / total)


def _one_pass(predict: Callable[[int], Latents], scale: Scale) -> float:
    """The seconds of one pass, after a few blocks have compiled the kernels."""
    counts = iter((4, scale.blocks))
    return timed(lambda: predict(next(counts)), 1)[0]


def run_job(folder: Path, scale: Scale) -> None:
    start = time.perf_counter()
    parts = write_comfy_set(folder / "comfy", scale.is_real, scale.device)
    definition = folder / "random-h3.json"
    sources = {part: str(path) for part, path in parts.items()}
    definition.write_text(json.dumps({"base": "minimax-h3", "sources": sources}), encoding="utf-8")
    size = sum(file.stat().st_size for file in (folder / "comfy").rglob("*"))
    report("job, writing its files", seconds=time.perf_counter() - start, gb=size / 1e9)

    width, height = scale.small
    image = str(DEFAULTS / "bench" / "first.png")
    job = Job(
        model=str(definition),
        prompt="A red ball rolls. " * 20,
        image=image,
        size=f"{width}x{height}",
        frames=scale.frames,
        steps=2,
        precision="int8",
        attention="int8",
    )
    runner = Runner(Settings(device=scale.device, vram=8, ram=26, output_dir=str(folder), accept_licences=LICENCE.id))
    stages: set[str] = set()

    def on_progress(stage: str, done: int, total: int) -> None:
        if stage not in stages or stage == "denoise":
            stages.add(stage)
            report(f"job, {stage} {done}/{total}", after_seconds=time.perf_counter() - start)

    with _watching_memory(scale) as peaks:
        task = runner.prepare(job)
        result = runner.run(task, Monitor(on_progress))
    memory = task.plan.memory
    report(
        f"job at {scale.name(scale.small)}, --vram 8 --ram 26",
        **{f"{kind}_gib": peak / GIB for kind, peak in peaks.items()},
        reserved_gib=(result.peak_vram or 0) / GIB,
        predicted_vram_gib=memory.vram / GIB,
        predicted_ram_gib=memory.ram / GIB,
        blocks={"resident": memory.resident, "pinned": memory.pinned, "mapped": memory.mapped},
        seconds={stage: round(taken, 1) for stage, taken in result.seconds.items()},
        notices=result.notices,
    )


def _watching_memory(scale: Scale) -> Any:
    if not scale.is_real:
        return nullcontext({})
    from benchmarks.budgets import watching_memory  # needs NVML

    return watching_memory()


ROWS = {"pass": time_pass, "modes": time_modes, "job": run_job}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--folder", help="where the random weights are written, and deleted afterwards")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for row in arguments.rows:
            ROWS[row](Path(folder), TINY if arguments.tiny else Scale())


if __name__ == "__main__":
    main()
