import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import accumulate, repeat
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from shared.errors import Cancelled, UserError
from shared.finishing import esrgan, upscaler_layout
from shared.finishing.resizing import resize
from shared.finishing.upscaler_layout import X4PLUS, CompactLayout, RrdbLayout, read_upscaler_layout
from shared.finishing.upscaler_loading import load_network
from shared.finishing.upscaling import Upscaler
from tests.measures import psnr
from tools.random_upscalers import TINY_COMPACT, TINY_RRDB, random_weights, write_upscaler

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
PLENTY = 2**34
TINY_X2 = replace(TINY_RRDB, unshuffle=2)


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def upscaled(file, frame, size, budget=PLENTY, device=CPU, dtype=None):
    """The result, and the number of tiles that made it."""
    counts = []
    (result,) = Upscaler(file, device, budget, dtype).upscale([frame], size, lambda _, total: counts.append(total))
    return result, counts[-1]


def with_esrgan_names(layout):
    layers = {"conv_first": "0", "conv_body": f"1.sub.{layout.blocks}", "conv_up1": "3", "conv_up2": "6"}
    layers |= {"conv_hr": 3 * layout.doublings + 2, "conv_last": 3 * layout.doublings + 4}
    renamed = {}
    for name, tensor in random_weights(layout).items():
        layer, leaf = name.rsplit(".", 1)
        old = layers.get(layer) or re.sub(r"body\.(\d+)\.rdb(\d)\.(conv\d)", r"1.sub.\1.RDB\2.\3.0", layer)
        renamed[f"model.{old}.{leaf}"] = tensor
    return renamed


@pytest.fixture
def file(tmp_path):
    return tmp_path / "4x upscaler.safetensors"


def test_the_published_networks_have_their_known_sizes():
    assert (X4PLUS.parameters, CompactLayout().parameters) == (16_697_987, 621_424)
    costs = [layout.cost((832, 480), (1664, 960), PLENTY, half=True) for layout in (X4PLUS, CompactLayout())]
    assert [cost.operations for cost in costs] == pytest.approx([14.3e12, 0.49e12], rel=0.02)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", ["params", "params_ema", "older names", "parallel"])
def test_a_pth_file_gives_what_safetensors_gives(file, form, zipped):
    weights = random_weights(TINY_RRDB)
    contents = {
        "params": {"params": weights},
        "params_ema": {"params": {name: 2 * tensor for name, tensor in weights.items()}, "params_ema": weights},
        "older names": with_esrgan_names(TINY_RRDB),
        "parallel": {f"module.{name}": tensor for name, tensor in weights.items()},
    }
    pth = file.with_suffix(".PTH")
    torch.save(contents[form], pth, _use_new_zipfile_serialization=zipped)
    results = [upscaled(path, noise(9, 7), (30, 20))[0] for path in (pth, write_upscaler(file, TINY_RRDB))]
    assert np.array_equal(*results)


def test_an_older_pth_file_that_is_cut_short_or_holds_code_is_refused(file):
    torch.save(random_weights(TINY_COMPACT), file, _use_new_zipfile_serialization=False)
    whole = file.read_bytes()
    for length in [*range(0, len(whole), 397), len(whole) - 1]:
        file.write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut short"):
            read_upscaler_layout(file)
    torch.save({"params": {"path": Path("x")}}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="more than plain tensors"):
        read_upscaler_layout(file)


def test_files_that_cannot_run_are_refused_by_their_headers(file, monkeypatch):
    save_file({"blocks.0.lora_A.weight": torch.zeros(4, 8)}, file)
    with pytest.raises(UserError, match="is not an upscaler"):
        read_upscaler_layout(file)
    weights = random_weights(TINY_COMPACT)
    save_file({name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}, file)
    with pytest.raises(UserError, match="too coarse"):
        read_upscaler_layout(file)
    save_file(weights | {"attention.weight": torch.zeros(8)}, file)
    for installed, missing in [((), "spandrel and torchvision"), (("spandrel",), "torchvision")]:
        monkeypatch.setattr(upscaler_layout, "find_spec", installed.__contains__)
        with pytest.raises(UserError, match=rf"need {missing}\..*pip install spandrel"):
            read_upscaler_layout(file)
    monkeypatch.setattr(upscaler_layout, "find_spec", bool)
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(UserError, match="could not be imported"):
        Upscaler(file, CPU, PLENTY)


def test_planning_imports_no_torch():
    code = "import sys, shared.finishing.upscaler_layout; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("layout", [TINY_RRDB, TINY_X2, TINY_COMPACT])
def test_cropping_first_and_tiling_give_what_the_whole_frame_gives(file, layout):
    write_upscaler(file, layout)
    frame, size = noise(201, 67), (150, 120)
    image = torch.from_numpy(frame).permute(2, 0, 1)[None] / 255
    whole = load_network(file, CPU, torch.float32).run(image)[0].permute(1, 2, 0)
    (expected,) = resize([(255 * whole.clamp(0, 1)).round().byte().numpy()], size)
    assert expected.std() > 10
    for budget, count in [(PLENTY, 1), (0, 9)]:
        result, tiles = upscaled(file, frame, size, budget)
        assert tiles == count and psnr(result, expected) > 70


@pytest.mark.parametrize(
    "layout", [RrdbLayout(1), RrdbLayout(1, unshuffle=2), RrdbLayout(2, doublings=0), CompactLayout()]
)
def test_the_cost_is_what_a_frame_takes(file, layout):
    write_upscaler(file, layout)
    source, size = (288, 24), (576, 48)
    budget = layout.cost(source, size, PLENTY, half=False).peak_bytes - 1
    cost = layout.cost(source, size, budget, half=False)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        _, tiles = upscaled(file, noise(*source), size, budget)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert tiles == cost.tiles > 1 and cost.peak_bytes <= budget
    assert peak == pytest.approx(cost.peak_bytes, rel=0.05)
    with FlopCounterMode(display=False) as ops:  # apart, since it allocates too
        upscaled(file, noise(*source), size, budget)
    assert ops.get_total_flops() == pytest.approx(cost.operations, rel=0.01)


def test_tiles_are_halved_after_an_oom_and_stay_so(file, spy):
    frame, size = noise(100, 80), (200, 160)
    expected, _ = upscaled(write_upscaler(file, TINY_COMPACT), frame, size)
    calls = spy(esrgan.Compact, "__call__", fails=[1])
    results = list(Upscaler(file, CPU, PLENTY).upscale([frame, frame], size))
    first, *later = [image.numel() for _, image in calls]
    assert max(later) <= first / 2 and psnr(results, [expected] * 2) > 70


def test_an_oom_on_the_smallest_tiles_names_the_way_out(file, spy):
    spy(esrgan.Compact, "__call__", fails=range(100))
    with pytest.raises(UserError, match=r"smallest tiles.*lanczos"):
        upscaled(write_upscaler(file, TINY_COMPACT), noise(100, 80), (200, 160))


def test_a_cancel_stops_between_tiles(file, spy):
    def cancel(done, total):
        if (done, total) == (2, 4):
            raise Cancelled

    calls = spy(esrgan.Compact, "__call__")
    upscaler = Upscaler(write_upscaler(file, TINY_COMPACT), CPU, 0)
    with pytest.raises(Cancelled):
        next(upscaler.upscale(repeat(noise(64, 64)), (128, 128), cancel))
    assert len(calls) == 2


def test_an_overflow_in_fp16_is_redone_in_fp32_and_nan_is_refused(file):
    weights = random_weights(TINY_COMPACT)
    weights["body.0.weight"] *= 1e6
    weights["body.2.weight"] /= 1e6
    save_file(weights, file)
    job = file, noise(12, 8), (24, 16)
    assert np.array_equal(upscaled(*job, dtype=torch.float16)[0], upscaled(*job)[0])
    save_file(weights | {"body.0.bias": torch.full([8], torch.nan)}, file)
    with pytest.raises(UserError, match="may be damaged"):
        upscaled(*job)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["realesrgan-x4plus", "realesrgan-x4plus-anime", "realesr-animevideov3-x4"])
def test_tiled_equals_whole_on_real_weights(name):
    if "REAL_UPSCALERS" not in os.environ:
        pytest.skip("needs REAL_UPSCALERS, a folder that tools.ncnn_upscalers wrote")
    file = Path(os.environ["REAL_UPSCALERS"]) / f"{name}.safetensors"
    picture = np.asarray(Image.open(ROOT / "docs/images/ui.png").convert("RGB"))
    (frame,) = resize([picture], (160, 48))
    budget = read_upscaler_layout(file).cost((160, 48), (640, 192), PLENTY, half=False).peak_bytes - 1
    (whole, _), (tiled, tiles) = (upscaled(file, frame, (640, 192), limit) for limit in (PLENTY, budget))
    print(name, psnr(tiled, whole), "dB")
    assert tiles > 1 and psnr(tiled, whole) > 50


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [RrdbLayout(2), RrdbLayout(2, unshuffle=2), CompactLayout()])
def test_a_card_gives_what_the_cpu_gives_within_the_budget(file, layout):
    from shared.memory.device import capped

    job = write_upscaler(file, layout), noise(416, 240), (540, 960)
    card, budget = torch.device("cuda", 0), 2**28
    with capped(card, torch.cuda.memory_reserved() + budget):
        result, _ = upscaled(*job, budget, card)
    assert psnr(result, upscaled(*job)[0]) > 45
