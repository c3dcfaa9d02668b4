import sys

import pytest
import torch

from shared.kernels import linears
from shared.kernels.fused import FusedKernels
from shared.kernels.plain import FP8, Encoding, Kernels, LowRank, quantise
from shared.kernels.target import RTX_20, RTX_30, RTX_40, matmul_shapes
from tests.measures import relative_error

HOPPER, RTX_50 = (9, 0), (12, 0)
PATHS = {
    "rtx20": (torch.int8, RTX_20, None),
    "rtx30": (torch.int8, RTX_30, None),
    "rtx40-fp8": (FP8, RTX_40, None),
    "hopper": (torch.int8, HOPPER, None),
    "hopper-fp8": (FP8, HOPPER, None),
    **{f"other{i}": (torch.int8, RTX_30, shape) for i, shape in enumerate(matmul_shapes(RTX_30)[1:])},
}


@pytest.fixture(params=PATHS)
def path(request, device):
    """The 8-bit type, and the kernels of one kind of card."""
    storage, capability, shape = PATHS[request.param]
    if device == "cpu" and storage == FP8:
        pytest.skip("the interpreter has no FP8 matmul")
    if device == "cuda":
        own = torch.cuda.get_device_capability()
        if own < capability or (capability == HOPPER and own != HOPPER):
            pytest.skip("this card cannot run that path")
    return storage, FusedKernels(shape, capability)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"), [(131, 256, 144, 0), (3, 80, 40, 48), (1100, 64, 272, 128)]
)
def test_scaled_matmul_matches_its_twin(path, device, rows, inputs, outputs, rank):
    storage, kernels = path
    x, weight = (quantise(torch.randn(count, inputs, device=device), storage) for count in (rows, outputs))
    bias, narrow, up = (torch.randn(size, device=device).half() for size in (outputs, (rows, rank), (outputs, rank)))
    lora = LowRank(narrow, up) if rank else None
    ours, theirs = bias.new_full((2, rows, outputs), torch.nan)
    kernels.scaled_matmul(x, weight, bias, ours, lora)
    assert relative_error(ours, Kernels().scaled_matmul(x, weight, bias, theirs, lora)) < 3e-3


@pytest.mark.parametrize(("rows", "outputs", "rank"), [(131, 256, 128), (3, 40, 48)])
def test_adding_a_low_rank_product_matches_its_twin(device, rows, outputs, rank):
    ours, narrow, up = (torch.randn(s, device=device).half() for s in ((rows, outputs), (rows, rank), (outputs, rank)))
    theirs = ours.clone()
    FusedKernels(capability=RTX_30).add_low_rank(ours, narrow, up)
    Kernels().add_low_rank(theirs, narrow, up)
    assert relative_error(ours, theirs) < 1e-3


def test_a_rotated_linear_withstands_outliers(device):
    x, weight = torch.randn(8, 5120, device=device), torch.randn(64, 5120, device=device)
    x[:, [5, 700, 2100, 4000]] *= 30
    kernels = FusedKernels(capability=RTX_30 if device == "cpu" else None)
    rows, matrix = (kernels.quantise(side, Encoding(torch.int8, 256)) for side in (x, weight))
    assert relative_error(kernels.scaled_matmul(rows, matrix, None, x.new_empty(8, 64)), x @ weight.T) < 0.025


@pytest.mark.parametrize("system", ["linux", "win32"])
@pytest.mark.parametrize("capability", [RTX_40, HOPPER, RTX_50])
def test_fp8_takes_pytorchs_row_scaled_matmul_only_on_hopper_under_linux(monkeypatch, system, capability):
    taken, rows = [], quantise(torch.randn(32, 32), FP8)
    monkeypatch.setattr(linears, "with_scaled_mm", lambda *_: taken.append("pytorch"))
    monkeypatch.setattr(linears, "with_triton", lambda *_: taken.append("triton"))
    monkeypatch.setattr(sys, "platform", system)
    FusedKernels(capability=capability).scaled_matmul(rows, rows, None, torch.empty(32, 32))
    assert taken == ["pytorch" if (system, capability) == ("linux", HOPPER) else "triton"]
