"""Decoding 832x480x81 in bf16 beside diffusers, and how far each is from fp32: python -m benchmarks.vae"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from benchmarks.timing import relative_error, report, timed
from models.wan.vae.decode import decode_strip
from models.wan.vae.model import Vae
from shared.kernels.select import load_kernels
from shared.memory.plan import GIB
from tools.random_model import write_vae

ROWS, COLUMNS = 60, 104


def measured(decode: Callable[[], Tensor]) -> tuple[float, float, Tensor]:
    """Times a decode. Returns the seconds, the peak GiB allocated besides the output, and the output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    size = decode().nbytes
    peak = torch.cuda.max_memory_allocated() - before - size
    taken, pixels = timed(decode, 1)
    return taken, peak / GIB, pixels


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_vae(Path(folder), latents_mean=[0.0] * 16, latents_std=[1.0] * 16)
        peer: Any = AutoencoderKLWan.from_pretrained(folder).cuda()
        vae = Vae(Path(folder), torch.device("cuda"), torch.bfloat16)
    latents = torch.randn(1, 16, 21, ROWS, COLUMNS, device="cuda")

    def ours() -> Tensor:
        video = latents.new_empty(81, 8 * ROWS, 8 * COLUMNS, 3, dtype=torch.bfloat16)
        frames = decode_strip(vae, latents[0], load_kernels(fused=True), range(ROWS), range(ROWS))
        for place, pixels in zip(video, frames, strict=True):
            torch.clamp(pixels, -1, 1, out=place)
        return video.permute(3, 0, 1, 2)[None]

    exact = peer.decode(latents).sample
    peer.bfloat16()
    with vae.on_device("decoder"):
        for name, decode in {"diffusers": lambda: peer.decode(latents.bfloat16()).sample, "ours": ours}.items():
            taken, peak, pixels = measured(decode)
            weights = sum(weight.nbytes for weight in (vae.model if name == "ours" else peer).decoder.parameters())
            report(f"decode, {name}", seconds=taken, gib=peak + weights / GIB, error=relative_error(pixels, exact))


if __name__ == "__main__":
    main()
