"""Random packed matrices, for the trial of the kernels that unpack them.

Each format compiles a kernel of its own, which takes time. So only three are tried: GGUF's commonest type,
a ComfyUI format that unpacks to floats, and one that unpacks to INT8.
"""

import torch
from torch import Tensor

from shared.kernels.unpack.comfy_twin import ComfyMatrix
from shared.kernels.unpack.types import COMFY_PACKINGS, GROUP, PACKINGS

ROWS = 128  # nvfp4 keeps its scales in tiles of 128 rows
WIDTH = 1536
SCALE_BYTES = 0x30, 0x50  # in FP8, these stand for 0.5 to 8


def packed_matrices(device: torch.device) -> dict[str, Tensor | ComfyMatrix]:
    """One matrix in each sampled format, by the format's name."""

    def random_bytes(*shape: int, between: tuple[int, int] = (0, 256)) -> Tensor:
        return torch.randint(*between, shape, dtype=torch.uint8, device=device)

    gguf = PACKINGS["Q4_K"]
    blocks = random_bytes(ROWS, WIDTH // gguf.values, gguf.bytes)
    blocks.view(torch.float16)[..., :2] = 0.01  # a block begins with two scales, and random bytes could be NaN
    matrices: dict[str, Tensor | ComfyMatrix] = {gguf.name: blocks}
    for name in ("nvfp4", "w6a8_int8"):
        packing = COMFY_PACKINGS[name]
        codes = random_bytes(ROWS, WIDTH * packing.bits // 8)
        row_scales = torch.rand(ROWS, 1, device=device)
        group_scales = random_bytes(ROWS, WIDTH // GROUP, between=SCALE_BYTES)
        matrices[name] = ComfyMatrix(packing, (ROWS, WIDTH), codes, row_scales, group_scales, None)
    return matrices
