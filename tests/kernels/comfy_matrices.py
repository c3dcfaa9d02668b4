"""Random matrices in every form that the kernel for ComfyUI's packed formats tells apart."""

import torch

from shared.kernels.unpack.comfy_twin import ComfyMatrix
from shared.kernels.unpack.types import COMFY_PACKINGS
from tools.random_weights import random_comfy_layer

CASES = [*COMFY_PACKINGS, "asym_w4a8_int8 codebook", "asym_w4a8_int8 fp32-scales"]


def random_matrix(case, rows, columns, device="cpu"):
    kind, _, option = case.partition(" ")
    group = {"": 16, "codebook": 32, "fp32-scales": 4}[option]
    layer = random_comfy_layer(kind, rows, columns, device, group)
    scales = None if kind == "convrot_w4a4" else layer.get("weight_s_rel", layer.get("weight_scale"))
    if scales is not None:
        scales = 1.7 * scales.float() if option == "fp32-scales" else scales.view(torch.uint8)
    codebook = 8 * torch.randn(16, device=device) if option == "codebook" else None
    row_scales = torch.rand(rows, 1, device=device) if kind == "nvfp4" else None
    codes = layer["weight"].view(torch.uint8)
    return ComfyMatrix(COMFY_PACKINGS[kind], (rows, columns), codes, row_scales, scales, codebook)
