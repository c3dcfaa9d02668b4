import pytest
import torch

from shared.kernels.select import load_kernels
from shared.kernels.unpack import twin
from shared.kernels.unpack.types import PACKINGS
from tests.measures import relative_error
from tools.random_weights import random_blocks


@pytest.mark.parametrize("kind", PACKINGS)
def test_unpacking_matches_its_twin(device, kind):
    packed = random_blocks(kind, 7, 768, device)  # one whole program and a part of the next
    values = load_kernels(fused=True).unpack(packed, torch.float32)
    assert relative_error(values, twin.unpack(packed.cpu(), torch.float32)) < 1e-6
