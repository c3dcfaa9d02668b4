"""Against spandrel, which `.ci/run` installs apart, without torchvision."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import save_file

from shared.errors import UserError
from shared.finishing.upscaler_layout import CompactLayout, RrdbLayout, read_upscaler_layout
from shared.finishing.upscaler_loading import load_network
from tests.finishing.test_upscaling import CPU, noise, upscaled, with_esrgan_names
from tests.measures import psnr
from tools.random_upscalers import random_weights

pytestmark = pytest.mark.skipif(not find_spec("spandrel"), reason="needs spandrel")


@pytest.fixture
def spandrel(monkeypatch):
    if not find_spec("torchvision"):  # only its networks for faces and inpainting use it
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
            monkeypatch.setitem(sys.modules, name, MagicMock(__spec__=name))
    import spandrel

    return spandrel


def with_bsrgan_names(layout):
    weights = random_weights(layout)
    renames = {"conv_body": "trunk_conv", "body": "RRDB_trunk", "rdb": "RDB", "conv_up": "upconv", "conv_hr": "HRconv"}
    for ours, theirs in renames.items():
        weights = {name.replace(ours, theirs): tensor for name, tensor in weights.items()}
    return weights


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        (RrdbLayout(), random_weights),
        (RrdbLayout(6), random_weights),
        (RrdbLayout(2, unshuffle=2), random_weights),
        (RrdbLayout(2, unshuffle=4), random_weights),
        (RrdbLayout(2), with_esrgan_names),
        (RrdbLayout(2, doublings=1), with_esrgan_names),
        (RrdbLayout(2, doublings=0), with_esrgan_names),
        (RrdbLayout(2), with_bsrgan_names),
        (CompactLayout(), random_weights),
        (CompactLayout(34), random_weights),
        (CompactLayout(10, width=24, shuffle=2), random_weights),
    ],
)
def test_our_networks_match_spandrel(tmp_path, spandrel, layout, named):
    file = tmp_path / "upscaler.safetensors"
    save_file(named(layout), file)
    assert read_upscaler_layout(file) == layout
    image = torch.rand(1, 3, 12, 16)
    with torch.no_grad():
        expected = spandrel.ModelLoader().load_from_file(file).model(image)  # unclamped
    difference = (load_network(file, CPU, torch.float32).run(image) - expected).abs().max()
    assert expected.std() > 0.03 and difference < 1e-4


def test_another_architecture_runs_through_spandrel_in_tiles(tmp_path, spandrel):
    from spandrel.architectures.SAFMN import SAFMN
    from spandrel.architectures.SPAN import SPAN

    file = tmp_path / "2x.pth"
    torch.save({"params": SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2).state_dict()}, file)
    assert read_upscaler_layout(file).needs_spandrel
    frame = noise(101, 40)
    image = torch.from_numpy(frame).permute(2, 0, 1)[None] / 255
    expected = 255 * spandrel.ModelLoader().load_from_file(file)(image)[0].permute(1, 2, 0)
    result, tiles = upscaled(file, frame, (202, 80), budget=0)
    assert tiles > 1 and expected.std() > 10 and psnr(result, expected.round()) > 50

    torch.save(SAFMN(dim=8, n_blocks=1, upscaling_factor=3).state_dict(), file)
    assert upscaled(file, frame, (90, 160))[0].shape == (160, 90, 3)


def test_a_file_that_spandrel_does_not_know_or_that_is_not_rgb_is_refused(tmp_path, spandrel):
    from spandrel.architectures.Compact import Compact

    file = tmp_path / "model.safetensors"
    save_file({"conv.weight": torch.zeros(4, 3, 3, 3)}, file)
    with pytest.raises(UserError, match="not an upscaler that spandrel"):
        load_network(file, CPU, torch.float32)
    save_file(Compact(num_in_ch=1, num_out_ch=1, num_feat=8, num_conv=2).state_dict(), file)
    with pytest.raises(UserError, match="RGB frames"):
        load_network(file, CPU, torch.float32)
