import pytest
import torch
from torch.nn import functional as F

from shared.kernels.int8_attention import twin
from shared.kernels.int8_attention.scheme import HOPPER
from tests.measures import relative_error


@pytest.mark.parametrize("keys", [1_000, 140_000])
def test_the_error_does_not_grow_with_the_number_of_keys(keys):
    q, k, v = torch.randn(3, 1, keys, 1, 128).bfloat16().float()
    out, _ = twin.attend(q[:, :32], twin.prepare(k, v, HOPPER), 128**-0.5)
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q[:, :32], k, v)))
    assert relative_error(out, expected.transpose(1, 2)) < 0.037
