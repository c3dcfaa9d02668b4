"""Compiles the unpacking kernel for one card without a GPU, and prints each type's shared memory."""

import json
import sys

import torch

from shared.kernels.unpack.kernel import unpack
from shared.kernels.unpack.types import PACKINGS
from tests.kernels.comfy_matrices import random_matrix
from tests.kernels.compile_for import compile_only

if __name__ == "__main__":
    compiled = compile_only(int(sys.argv[1]))
    for kind in sys.argv[2:]:
        if kind in PACKINGS:
            unpack(torch.zeros(64, 20, PACKINGS[kind].bytes, dtype=torch.uint8), torch.bfloat16)
        else:
            unpack(random_matrix(kind, 64, 5120), torch.bfloat16)
    print(json.dumps([kernel.metadata.shared for kernel in compiled]))
