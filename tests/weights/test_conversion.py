import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shared.kernels.plain import Encoding, Kernels, quantise
from shared.kernels.select import load_kernels
from shared.memory.buffer import BufferLayout
from shared.memory.link import Link, link_to
from shared.weights import upload
from shared.weights.checkpoint import real_value
from shared.weights.conversion import convert_block, converted_shapes
from shared.weights.linear import Linear
from tests.measures import relative_error
from tests.weights.writers import WRITERS, load, random_weights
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


class Operations(TorchDispatchMode):
    """Records each operation whose result is on the meta device, with the result's type."""

    def __init__(self):
        super().__init__()
        self.on_meta = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.on_meta.add((function, result.dtype))
        return result


@pytest.mark.parametrize("layout", ["comfy", "kijai", "plain-e4m3", "gguf", "mixed", "mixed-smoothed"])
def test_a_blocks_layout_is_known_without_arithmetic(tmp_path, layout):
    WRITERS[layout](tmp_path / "file", random_weights())
    weights = load(tmp_path / "file").sources[0].weights
    for linears in (torch.bfloat16, torch.float8_e4m3fn, torch.int8):
        with Operations() as operations:
            shapes = converted_shapes(weights, linears, torch.bfloat16)
        assert {function for function, _ in operations.on_meta} == {torch.ops.aten.empty.memory_format}
        assert BufferLayout.of(shapes) == BufferLayout.of(convert_block(weights, linears, torch.bfloat16, CPU))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_never_reaches_a_device_that_lacks_it(dtype):
    """The meta device stands for MPS."""
    weights = {"q.weight": torch.ones(4, 4).to(dtype), "q.scale": torch.ones(4, 1), "q.bias": torch.ones(4).to(dtype)}
    with Operations() as operations:
        real_value(weights, "q.weight", torch.device("meta"), torch.bfloat16)
        convert_block(weights, torch.bfloat16, torch.bfloat16, torch.device("meta"))
    assert {seen for _, seen in operations.on_meta} == {torch.float16, torch.bfloat16, torch.float32}


def test_linears_of_different_rotations_can_share_an_input():
    x, weight = torch.randn(16, 256), torch.randn(32, 256)
    shared = quantise(x, torch.int8, 256)
    for rotation in (1, 64, 256):
        data, scale, _ = quantise(weight, torch.int8, rotation)
        linear = int8_linear({"weight": data, "scale": scale, "rotation": torch.zeros(rotation, dtype=torch.int8)})
        assert linear.takes.rotation == rotation
        assert relative_error(linear(shared, Kernels()), x @ weight.T) < 0.015


def test_an_upload_waits_for_each_buffer_before_it_fills_it_again(monkeypatch):
    class Counting(Link):
        marks, awaited, buffers = 0, (), 0

        def host_buffer(self, size):
            self.buffers += 1
            return super().host_buffer(size)

        def compute_mark(self):
            self.marks += 1
            return self.marks

        def host_waits(self, mark):
            self.awaited += (mark,)

    monkeypatch.setattr(upload, "PIECE", 64)
    link = Counting(CPU)
    uploader = upload.Uploader(link)
    for tensor in (torch.randn(5, 7), torch.randn(8, 5).half()):
        assert torch.equal(uploader(tensor), tensor)
    assert (link.awaited, link.buffers) == ((None, None, 1, 2, 3), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_card_converts_as_the_cpu_does(stored):
    card = torch.device("cuda:0")
    weights = {"q.weight": torch.randn(8192, 5120).to(stored), "q.scale": torch.rand(1, 1).expand(8192, 1)}
    uploader, kernels = upload.Uploader(link_to(card)), load_kernels(fused=True)
    converted = convert_block(weights, torch.int8, torch.bfloat16, card, kernels, uploader)
    values = real_value(converted, "q.weight", card, torch.float32).cpu()
    assert relative_error(values, real_value(weights, "q.weight", CPU, torch.float32)) < 0.01
