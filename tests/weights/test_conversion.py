import pytest
import torch

from shared.kernels.plain import Encoding, Kernels, quantise
from shared.weights.conversion import convert_block
from shared.weights.linear import Linear
from tools.random_weights import random_blocks

CPU = torch.device("cpu")


def int8_linear(weights):
    return Linear(
        convert_block(weights | {"bias": torch.zeros(len(weights["weight"]))}, torch.int8, torch.float32, CPU)
    )


def error_of(linear, x, weight):
    expected = x @ weight.T
    return (linear(Kernels().quantise(x, linear.takes), Kernels()) - expected).norm() / expected.norm()


def test_rotation_keeps_a_linear_accurate_when_four_inputs_are_30_times_too_large():
    torch.manual_seed(0)
    x, weight, outliers = torch.randn(64, 5120), torch.randn(256, 5120), torch.randperm(5120)[:4]
    x[:, outliers] *= 30
    weight[:, outliers] /= 30
    data, scale, _ = quantise(weight, torch.int8)
    assert error_of(int8_linear({"weight": weight}), x, weight) <= 0.025
    assert error_of(int8_linear({"weight": data, "scale": scale}), x, weight) > 0.08


@pytest.mark.parametrize("stored", ["bf16", "fp8", "gguf", "int8"])
def test_int8_is_rotated_unless_the_file_holds_plain_int8(stored):
    weight = torch.randn(16, 512)
    weights = {
        "bf16": {"weight": weight.bfloat16()},
        "fp8": {"weight": weight.to(torch.float8_e4m3fn)},
        "gguf": {"weight": random_blocks("Q8_0", 16, 512)},
        "int8": {"weight": weight.to(torch.int8), "scale": torch.ones(16, 1)},
    }[stored]
    assert int8_linear(weights).takes == Encoding(torch.int8, 1 if stored == "int8" else 256)
