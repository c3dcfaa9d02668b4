"""MiniMax H3 with random weights: python -m benchmarks.h3 [pass] [modes] [job]

pass   One pass at 864x480x124, beside diffusers.
modes  One pass at 1344x768x124 with dense attention, and with each sparse mode.
job    A whole job on ComfyUI's set of files at full size, within --vram 8 --ram 26. Linux only.

The first two run --blocks of the 50 blocks, which are two distinct ones in turn.
The job's files are 42.5 GB long and take 14 GB of disk: from the fifth block or text layer on, the matrices are holes,
which read as zeros. They are read, moved and multiplied as any others, so the memory is real, but the times are not.
--tiny runs everything small, on the CPU.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import nn

from benchmarks.timing import anonymous_ram, relative_error, report, timed
from models.h3.family import LICENCE, H3Spec
from models.h3.lengths import SPEAKERS, audio_latents, grid_of
from models.h3.modulation import times_at
from models.h3.runtime import H3Runtime
from models.h3.sequence import Latents, Layout, Prompt, patchify
from models.h3.transformer import Sparse
from models.h3.transformer_files import read_config
from models.h3.vdn_files import BRANCH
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
from shared.memory.plan import CUDA_CONTEXT, GIB
from shared.monitor import Monitor
from shared.weights.precision import DTYPES, Precision
from tools.random_h3 import TINY_TRANSFORMER
from tools.random_h3_comfy import write_comfy_set
from tools.random_model import write_transformer
from tools.random_vdn import write_branch
from tools.random_veda import write_predictor

PATHS = {"fast": ("fp8", "int8"), "fast without FP8": ("int8", "int8")}
TIMES = times_at(video_sigma=0.9, audio_sigma=0.7)
DISTINCT_BLOCKS = 2
WRITTEN_LAYERS = 4  # the accuracy check runs so many blocks


@dataclass(frozen=True)
class Scale:
    """The sizes to measure at."""

    device: str = "cuda"
    blocks: int = 10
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
    what = f"pass at {scale.name(scale.small)}, {scale.blocks} blocks of 50"
    peer_seconds, (expected, _) = timed(clip.diffusers_pass(), 2)
    report(f"{what}, diffusers", seconds=peer_seconds)
    for path, (precision, attention) in PATHS.items():
        taken, velocity = timed(partial(clip.our_pass(precision, attention), scale.blocks), 2)
        difference = relative_error(patchify(velocity.video), expected[0])
        report(f"{what}, {path}", seconds=taken, speedup=peer_seconds / taken, difference=difference)


def time_modes(folder: Path, scale: Scale) -> None:
    """Every block of a sparse pass is sparse here. In a job, sol keeps two of the 50 dense."""
    clip = Clip(folder, scale, scale.large)
    what = f"pass at {scale.name(scale.large)}, {scale.blocks} blocks of 50"
    predict = clip.our_pass(*PATHS["fast"])
    dense_seconds = _one_pass(predict, scale)
    report(f"{what}, dense", seconds=dense_seconds)
    for mode in ("sol", "veda", "vdn"):
        files = {}
        if mode == "veda":
            files[PREDICTOR] = write_predictor(
                folder / "veda.safetensors", scale.blocks, clip.config.heads, device=scale.device
            )
        if mode == "vdn":  # without its two LoRAs, as the other modes run without any
            files[BRANCH] = write_branch(folder / "vdn.safetensors", clip.config, scale.device)
            predict = clip.our_pass(*PATHS["fast"], files)
        sparsity = Sparsity(mode, H3Spec(clip.config).sparse_defaults(mode).density)
        method = H3Runtime(clip.config, files).load_sparse(sparsity, clip.layout, clip.device)
        taken = _one_pass(partial(predict, sparse=Sparse(method)), scale)
        computed, total = method.tally.tolist()
        report(f"{what}, {mode}", seconds=taken, speedup=dense_seconds / taken, density=computed / total)


def _one_pass(predict: Callable[[int], Latents], scale: Scale) -> float:
    """The seconds of one pass, after a few blocks have compiled the kernels."""
    counts = iter((3, scale.blocks))
    return timed(lambda: predict(next(counts)), 1)[0]


def run_job(folder: Path, scale: Scale) -> None:
    start = time.perf_counter()
    parts = write_comfy_set(folder / "comfy", scale.is_real, scale.device, WRITTEN_LAYERS)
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
    runner = Runner(
        Settings(device=scale.device, vram=8, ram=26, output_dir=str(folder), accept_licences=(LICENCE.id,))
    )
    stages: set[str] = set()

    with _watching_ram() as peak:

        def so_far() -> dict[str, float]:
            reserved = torch.cuda.max_memory_reserved() if scale.is_real else 0
            return {"peak_reserved_gib": reserved / GIB, "peak_ram_gib": peak[0] / GIB}

        def on_progress(stage: str, done: int, total: int) -> None:
            if stage not in stages or stage == "denoise":
                stages.add(stage)
                report(f"job, {stage} {done}/{total}", after_seconds=time.perf_counter() - start, **so_far())

        result = runner.generate(job, Monitor(on_progress))
    report(
        f"job at {scale.name(scale.small)}, --vram 8 --ram 26",
        **so_far(),
        allowed_for_the_context_gib=CUDA_CONTEXT / GIB,
        seconds={stage: round(taken, 1) for stage, taken in result.seconds.items()},
        plan=result.plan,
        notices=result.notices,
    )


@contextmanager
def _watching_ram() -> Iterator[list[int]]:
    """Samples this process's peak RAM, pinned included, into the yielded list. Mapped files do not count."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], anonymous_ram())

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


ROWS = {"pass": time_pass, "modes": time_modes, "job": run_job}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--blocks", type=int, choices=range(4, 51, DISTINCT_BLOCKS), default=Scale.blocks, metavar="N")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--folder", help="where the random weights are written, and deleted afterwards")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for row in arguments.rows:
            ROWS[row](Path(folder), TINY if arguments.tiny else Scale(blocks=arguments.blocks))


if __name__ == "__main__":
    main()
