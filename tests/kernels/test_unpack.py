import pytest
import torch

from shared.kernels.select import load_kernels
from shared.kernels.unpack import twin
from shared.kernels.unpack.types import PACKINGS
from tests.kernels.comfy_matrices import CASES, random_matrix
from tests.measures import relative_error
from tools.random_weights import random_blocks


@pytest.mark.parametrize("kind", PACKINGS)
def test_unpacking_matches_its_twin(device, kind):
    packed = random_blocks(kind, 7, 768, device)  # one whole program and a part of the next
    values = load_kernels(fused=True).unpack(packed, torch.float32)
    assert relative_error(values, twin.unpack(packed.cpu(), torch.float32)) < 1e-6


@pytest.mark.parametrize("case", CASES)
def test_comfy_unpacking_equals_its_twin(device, case):
    # Past one program in columns; and past one tile of swizzled scales in rows, with padding.
    for rows, columns in [(2, 2048 + 192), *[(131, 72)] * (case in ("mxfp8", "nvfp4"))]:
        matrix = random_matrix(case, rows, columns, device)
        assert torch.equal(load_kernels(fused=True).unpack(matrix, torch.float32), twin.unpack(matrix, torch.float32))
