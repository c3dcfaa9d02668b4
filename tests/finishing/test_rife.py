"""RIFE's files, and what the planner predicts of it."""

import subprocess
import sys
import zipfile
from dataclasses import replace
from fractions import Fraction
from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from shared.errors import UserError
from shared.finishing.retiming import Gap, retime
from shared.finishing.rife import Rife
from shared.finishing.rife_layout import LAYOUTS, RIFE_4_26, read_rife_layout
from shared.finishing.rife_network import RifeNetwork
from tests.measures import psnr
from tests.memory.test_footprint import LiveBytes
from tools.random_rife import random_weights, write_rife

CPU = torch.device("cpu")


def slow(layouts):
    return [pytest.param(layout, marks=pytest.mark.slow) for layout in layouts]


def waves(frames, width=64, height=48):
    y, x, channel = np.ogrid[:height, :width, :3]
    return [(128 + 100 * np.sin((x + n) / 9 + channel) * np.cos(y / 7)).astype(np.uint8) for n in range(frames)]


def zeros(layout, dtype=torch.float32):
    return {name: torch.zeros(shape, dtype=dtype) for name, shape in layout.shapes().items()}


def middle_frame(rife, **size):
    return list(retime(waves(2, **size), 16, 32, rife))[1]


@pytest.fixture(scope="module")
def weights():
    return random_weights()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_rife(tmp_path_factory.mktemp("rife") / "rife.safetensors")


@pytest.mark.parametrize(("layout", "tensors", "values"), [(RIFE_4_26, 158, 5_664_776), (LAYOUTS[-1], 124, 5_325_012)])
def test_layouts_have_the_published_sizes(layout, tensors, values):
    assert len(layout.shapes()) == tensors
    assert sum(map(prod, layout.shapes().values())) == values


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
def test_a_version_is_known_by_its_shapes(tmp_path, layout):
    save_file(zeros(layout, torch.float16), tmp_path / "flownet")
    assert read_rife_layout(tmp_path / "flownet") == layout


@pytest.mark.parametrize(
    ("name", "rename"),
    [
        ("rife_v4.26.safetensors", lambda key: key.replace("block", "blocks.", key.startswith("block"))),
        ("flownet.pkl", lambda key: f"module.{key}"),
        ("rife426.pth", lambda key: key),
        ("Rife 4.26 (1).PTH", lambda key: f"module.flownet.{key}"),
    ],
)
def test_every_naming_and_container_gives_the_same_frame(tmp_path, weights, file, name, rename):
    training_only = {"teacher.conv0.0.0.weight": torch.ones(2), "caltime.0.weight": torch.ones(2)}
    tensors = {rename(key): tensor for key, tensor in (weights | training_only).items()}
    (save_file if name.endswith(".safetensors") else torch.save)(tensors, tmp_path / name)
    assert np.array_equal(middle_frame(Rife(tmp_path / name, CPU)), middle_frame(Rife(file, CPU)))


def rife_4_17(weights):
    return zeros(replace(LAYOUTS[-1], features=8, deep_encoder=True))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rife_4_17, "a version of RIFE that Reelwright does not run.*Use RIFE 4.26"),
        (lambda weights: {"conv_first.weight": torch.ones(2)}, "is not a RIFE model"),
        (lambda weights: dict(list(weights.items())[:-1]), '1 missing .first: "block4.lastconv.0.bias"'),
        (lambda weights: weights | {"unet.weight": torch.ones(2)}, '1 unknown .first: "unet.weight"'),
        (lambda weights: {key: tensor.to(torch.int8) for key, tensor in weights.items()}, "stores RIFE as I8"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, weights, spoil, message):
    save_file(spoil(weights), tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=f"other.safetensors.*{message}"):
        read_rife_layout(tmp_path / "other.safetensors")


def test_broken_downloads_and_archives_are_refused(tmp_path, file):
    (tmp_path / "short.safetensors").write_bytes(file.read_bytes()[:100_000])
    (tmp_path / "empty.pkl").touch()
    with zipfile.ZipFile(tmp_path / "RIFEv4.26_0921.zip", "w") as archive:
        archive.writestr("train_log/flownet.pkl", "")
    torch.save({"block0.conv0.0.0.weight": Fraction(1)}, tmp_path / "objects.pkl")
    for name, message in {
        "short.safetensors": "cut short",
        "empty.pkl": "cut short",
        "RIFEv4.26_0921.zip": "Unpack it",
        "objects.pkl": "more than plain tensors",
    }.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            read_rife_layout(tmp_path / name)


def test_damaged_weights_give_an_error_and_no_black_frame(tmp_path, weights):
    save_file(weights | {"block4.lastconv.0.bias": torch.full((52,), torch.nan)}, tmp_path / "nan.safetensors")
    with pytest.raises(UserError, match=r"nan\.safetensors. may be damaged"):
        middle_frame(Rife(tmp_path / "nan.safetensors", CPU))


def test_each_source_frame_is_encoded_once(file, spy):
    encoded = spy(RifeNetwork, "encode")
    source = waves(4)
    output = list(retime(source, 16, 48, Rife(file, CPU)))
    assert len(encoded) == 4
    assert np.array_equal(output[7], list(retime(source[2:], 16, 48, Rife(file, CPU)))[1])


def test_half_precision_keeps_positions_in_a_wide_frame():
    layout = replace(RIFE_4_26, widths=(8,) * 5)  # fp16 is slow on a CPU
    a, b = torch.rand(2, 1, 3, 64, 1024)  # noise, in which a fraction of a pixel shows

    def middle(dtype):
        network = RifeNetwork(layout, {name: tensor.to(dtype) for name, tensor in random_weights(layout).items()})
        return 255 * network.interpolate(network.encode(a), network.encode(b), 0.5)

    assert psnr(middle(torch.float16), middle(torch.float32)) > 50


def test_the_planner_needs_no_torch(file):
    script = (
        "import sys, pathlib, shared.finishing.retiming, shared.finishing.interpolation_filter;"
        "from shared.finishing.rife_layout import read_rife_layout;"
        "read_rife_layout(pathlib.Path(sys.argv[1])).peak_bytes((832, 480), half=True);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, file], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("layout", [RIFE_4_26, *slow(LAYOUTS[1:])], ids=lambda layout: layout.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_memory_stays_just_below_its_prediction(tmp_path, layout, dtype):
    save_file(zeros(layout, dtype), tmp_path / "rife")
    rife = Rife(tmp_path / "rife", CPU, dtype)
    a, b = waves(2, width=60)
    with LiveBytes() as memory:
        list(rife.fill(Gap(a, b, b, [Fraction(1, 2)], Fraction(1, 2))))
    predicted = layout.peak_bytes((60, 48), half=dtype == torch.float16)
    weights = dtype.itemsize * sum(map(prod, layout.shapes().values()))
    assert memory.peak <= predicted - weights <= 1.15 * memory.peak


@pytest.mark.parametrize("layout", [RIFE_4_26, *slow(LAYOUTS[1:])], ids=lambda layout: layout.name)
def test_operations_are_those_that_torch_counts(layout):
    network = RifeNetwork(layout, zeros(layout))
    width, height = layout.padded((100, 48))
    frame = torch.zeros(1, 3 + layout.features, height, width)
    with FlopCounterMode(display=False) as counter:
        network.interpolate(frame, frame, 0.5)
    assert layout.operations((100, 48)) == counter.get_total_flops()


@pytest.mark.gpu
def test_a_card_gives_the_frame_that_the_cpu_gives(file):
    size = {"width": 832, "height": 480}
    assert psnr(middle_frame(Rife(file, torch.device("cuda")), **size), middle_frame(Rife(file, CPU), **size)) > 50


@pytest.mark.gpu
def test_a_card_needs_little_more_than_predicted(file):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    list(retime(waves(5, 1080, 1920), 16, 60, Rife(file, torch.device("cuda"))))
    assert torch.cuda.max_memory_allocated() - before < 1.25 * RIFE_4_26.peak_bytes((1080, 1920), half=True)
