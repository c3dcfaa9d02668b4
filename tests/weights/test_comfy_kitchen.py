"""Files written by ComfyUI's own library. `.ci/run` installs it apart, since it is also an attention backend."""

import pytest
import torch
from safetensors.torch import save_file

from shared.errors import UserError
from shared.kernels.plain import Kernels
from shared.weights.checkpoint import map_tensors, real_value, without_padding
from shared.weights.conversion import convert_block
from shared.weights.linear import Linear, within
from tests.measures import relative_error
from tests.weights.writers import note

kitchen = pytest.importorskip("comfy_kitchen.tensor")
CPU = torch.device("cpu")
ROTATED = {"per_channel": True, "convrot": True}
CASES = {  # the library's layout and its options, and the marker's format and its options
    "int8": ("TensorWiseINT8Layout", {}, "int8_tensorwise", {}),
    "int8-rows": ("TensorWiseINT8Layout", {"per_channel": True}, "int8_tensorwise", {"per_row": True}),
    "convrot": ("TensorWiseINT8Layout", ROTATED, "int8_tensorwise", {"convrot": True}),
    "convrot-64": (
        "TensorWiseINT8Layout",
        ROTATED | {"convrot_groupsize": 64},
        "int8_tensorwise",
        {"params": {"convrot": True, "convrot_groupsize": 64}},
    ),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, "mxfp8", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, "nvfp4", {}),
    "w4a4": ("TensorCoreConvRotW4A4Layout", {}, "convrot_w4a4", {}),
    "w4a8": ("AsymW4A8Int8Layout", {}, "asym_w4a8_int8", {}),
    "w4a8-uniform": (
        "AsymW4A8Int8Layout",
        {"codebook": False, "scale_dtype": torch.float32, "group_size": 32},
        "asym_w4a8_int8",
        {"group_size": 32},
    ),
    "w6a8": ("AsymW4A8Int8Layout", {"bits": 6}, "w6a8_int8", {}),
}


def written(file, case, shape, **changes):
    """The values that the library dequantises."""
    layout, options, kind, marker = CASES[case]
    weight = torch.randn(shape) * torch.rand(shape[0], 1)
    quantised = kitchen.QuantizedTensor.from_float(weight, layout, **options | changes)
    tensors = {f"q.{name}": tensor.contiguous() for name, tensor in quantised.state_dict("weight").items()}
    save_file(tensors | {"q.bias": torch.zeros(shape[0]), "q.comfy_quant": note({"format": kind, **marker})}, file)
    return quantised.dequantize()


@pytest.mark.parametrize("case", CASES)
def test_a_file_loads_to_the_values_that_the_library_dequantises(tmp_path, case):
    expected = written(tmp_path / "file", case, (160, 512))
    tensors = map_tensors(tmp_path / "file")
    torch.testing.assert_close(real_value(tensors, "q.weight", CPU, torch.float32), expected, rtol=1e-6, atol=2e-6)

    x = torch.randn(8, 512)
    linear = Linear(within(convert_block(tensors, torch.int8, torch.float32, CPU), "q"))
    assert relative_error(linear(Kernels().quantise(x, linear.takes), Kernels()), x @ expected.T) < 0.012


@pytest.mark.parametrize("case", ["mxfp8", "nvfp4"])
def test_padding_is_cut_off(tmp_path, case):
    expected = written(tmp_path / "file", case, (133, 200))
    tensors = without_padding(map_tensors(tmp_path / "file"), {"q.weight": (133, 200)})
    torch.testing.assert_close(real_value(tensors, "q.weight", CPU, torch.float32), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"bits": 3}, "3-bit"), ({"bits": 5}, "5-bit"), ({"symmetric": False, "codebook": False}, "corrected")],
)
def test_its_other_rows_are_refused(tmp_path, changes, message):
    written(tmp_path / "file", "w4a8", (16, 256), **changes)
    with pytest.raises(UserError, match=message):
        map_tensors(tmp_path / "file")
