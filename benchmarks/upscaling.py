"""Quality and speed of the upscalers: python -m benchmarks.upscaling [--picture FILE] [UPSCALER...]

Quality needs upscaler files, and runs on any device. Speed needs a CUDA card, and uses random weights without files.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import report
from shared.finishing.resizing import resize
from shared.finishing.upscaler_layout import X4PLUS, CompactLayout, RrdbLayout, read_upscaler_layout
from shared.finishing.upscaling import Upscaler
from shared.memory.plan import GIB
from tests.measures import psnr
from tools.random_upscalers import write_upscaler

BUDGET = 6 * GIB
FRAMES, SOURCE = 81, (832, 480)
DELIVERED = [(1920, 1080), (1080, 1920)]
SMALL, LARGE = (128, 96), (512, 384)  # for quality, which a CPU must manage too


def report_quality(files: list[Path], picture: Path, device: torch.device) -> None:
    """How near each upscaler brings a reduced picture to the original, and how near the smallest tiles are to none."""
    (truth,) = resize([np.asarray(Image.open(picture).convert("RGB"))], LARGE)
    (small,) = resize([truth], SMALL)
    report("lanczos", db=psnr(next(resize([small], LARGE)), truth))
    for file in files:
        whole, tiled = (next(Upscaler(file, device, budget).upscale([small], LARGE)) for budget in (BUDGET, 0))
        report(file.stem, db=psnr(whole, truth), tiled_against_whole_db=psnr(tiled, whole))


def report_speed(files: list[Path], card: torch.device) -> None:
    """The seconds for a clip, with the copies to and from the card and the closing Lanczos."""
    frame = np.random.default_rng(0).integers(0, 256, (SOURCE[1], SOURCE[0], 3), np.uint8)
    for size in DELIVERED:
        report("lanczos", size=size, seconds=seconds_to_drain(resize(repeat(frame, FRAMES), size)))
        for file in files:
            upscaler = Upscaler(file, card, BUDGET)
            next(upscaler.upscale([frame], size))  # warms up
            torch.cuda.reset_peak_memory_stats()
            report(
                file.stem,
                card=torch.cuda.get_device_name(),
                size=size,
                seconds=seconds_to_drain(upscaler.upscale(repeat(frame, FRAMES), size)),
                peak_gib=torch.cuda.max_memory_allocated() / GIB,
                predicted_gib=read_upscaler_layout(file).cost(SOURCE, size, BUDGET, half=True).peak_bytes / GIB,
            )


def seconds_to_drain(frames: Iterable[np.ndarray]) -> float:
    start = time.perf_counter()
    for _ in frames:
        pass
    return time.perf_counter() - start


def random_files(folder: Path) -> list[Path]:
    layouts: list[RrdbLayout | CompactLayout] = [X4PLUS, RrdbLayout(unshuffle=2), RrdbLayout(blocks=6), CompactLayout()]
    return [write_upscaler(folder / f"{layout.name}, random.safetensors", layout) for layout in layouts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="UPSCALER")
    parser.add_argument("--picture", type=Path, default=Path("docs/images/ui.png"))
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    report_quality(arguments.files, arguments.picture, device)
    if device.type != "cuda":
        print("There is no CUDA card, so nothing was timed.")
        return
    with tempfile.TemporaryDirectory() as folder:
        report_speed(arguments.files or random_files(Path(folder)), device)


if __name__ == "__main__":
    main()
