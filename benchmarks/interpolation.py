"""How near the truth each interpolator comes, and how long it takes: python -m benchmarks.interpolation [RIFE_FILE]

Without a file, RIFE is timed on random weights, and its quality is not measured.
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import report, seconds
from shared.finishing.interpolation_filter import Minterpolate
from shared.finishing.retiming import Gap, Interpolator, retime
from shared.finishing.rife import Rife
from shared.finishing.rife_layout import read_rife_layout
from shared.memory.plan import GIB
from tools.demo.clips import ClipPainter, to_frames
from tools.demo.vocabulary import SCENES
from tools.random_rife import write_rife

SIZE, FRAMES, FPS = (832, 480), 81, Fraction(16)
# For each output rate: how many of the demo's frames lie between source frames, and between output frames.
STRIDES = {24: (3, 2), 32: (2, 1), 64: (4, 1)}


class Blend:
    """The baseline: an `Interpolator` that fades from one frame to the next."""

    def fill(self, gap: Gap) -> Iterator[np.ndarray]:
        for share in map(float, gap.times):
            yield ((1 - share) * gap.earlier + share * gap.later).round().astype(np.uint8)


def moving_shapes(scenes: range) -> np.ndarray:
    """The demo's clips, [clips, frames, height, width, 3]. Their shapes move 2 pixels a frame."""
    torch.manual_seed(0)
    return to_frames(ClipPainter(torch.device("cpu"), frames=13).draw(torch.tensor(scenes)))


def psnr_of_new_frames(interpolator: Interpolator, clips: np.ndarray, output_fps: int) -> float:
    """Leaves frames out of the clips, interpolates them again, and compares them with those that were left out."""
    source_stride, output_stride = STRIDES[output_fps]
    errors = []
    for clip in clips:
        output = retime(clip[::source_stride], FPS, Fraction(output_fps), interpolator)
        for number, frame in zip(range(0, len(clip), output_stride), output, strict=False):
            if number % source_stride:
                errors.append(np.mean((frame.astype(float) - clip[number]) ** 2))
    return float(10 * np.log10(255**2 / np.mean(errors)))


def panning_texture() -> list[np.ndarray]:
    width, height = SIZE
    coarse = np.random.default_rng(0).integers(0, 256, (height // 16, width // 8, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((2 * width, height)))
    return [texture[:, 4 * number : 4 * number + width].copy() for number in range(FRAMES)]


def double_the_rate(frames: list[np.ndarray], interpolator: Interpolator) -> None:
    deque(retime(frames, FPS, 2 * FPS, interpolator), maxlen=0)


def time_rife(frames: list[np.ndarray], file: Path) -> None:
    rife = Rife(file, torch.device("cuda"))
    taken = seconds(lambda: double_the_rate(frames, rife), 3)
    report(
        "81 frames of 832x480 to 32 fps, rife",
        card=torch.cuda.get_device_name(),
        seconds=taken,
        gib=torch.cuda.max_memory_allocated() / GIB,
        predicted_gib=read_rife_layout(file).peak_bytes(SIZE, half=True) / GIB,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rife_file", nargs="?", type=Path)
    file = parser.parse_args().rife_file
    frames = panning_texture()

    if torch.cuda.is_available():
        with tempfile.TemporaryDirectory() as folder:
            time_rife(frames, file or write_rife(Path(folder) / "random.safetensors"))
    start = time.process_time()
    double_the_rate(frames, Minterpolate())
    report("81 frames of 832x480 to 32 fps, ffmpeg", cpu_seconds=time.process_time() - start)

    interpolators: dict[str, Interpolator] = {"blend": Blend(), "ffmpeg": Minterpolate()}
    if file:
        interpolators["rife"] = Rife(file, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    clips = moving_shapes(range(0, len(SCENES), 5))  # every colour, shape and direction
    for fps in STRIDES:
        decibels = {name: psnr_of_new_frames(interpolator, clips, fps) for name, interpolator in interpolators.items()}
        report(f"moving shapes, PSNR of new frames at {fps} fps", **decibels)


if __name__ == "__main__":
    main()
