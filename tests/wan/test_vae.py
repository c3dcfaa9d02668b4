import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan

from models.wan.vae.decode import decode
from models.wan.vae.encode import encode
from models.wan.vae.model import Vae
from shared.kernels.plain import Kernels
from tests.measures import relative_error
from tools.random_model import write_vae

VERSIONS = {
    "2.1": {"base_dim": 8},
    "2.2": {"base_dim": 8, "decoder_base_dim": 12, "z_dim": 48, "is_residual": True, "in_channels": 12,
            "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}  # fmt: skip


@pytest.fixture(params=VERSIONS)
def pair(request, tmp_path):
    write_vae(tmp_path, **VERSIONS[request.param])
    peer = AutoencoderKLWan.from_pretrained(tmp_path).requires_grad_(False)
    mean, std = (torch.tensor(peer.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return Vae(tmp_path, torch.device("cpu"), torch.float32), peer, mean, std


@pytest.mark.parametrize("strips", [1, 3])
def test_decoding_matches_diffusers_with_no_seams(pair, strips, tmp_path):
    vae, peer, mean, std = pair
    latents = torch.randn(len(mean), 3, 29, 3)
    expected = (peer.decode((latents * std + mean)[None]).sample[0].permute(1, 2, 3, 0) + 1) * 127.5
    frames = np.stack(list(decode(vae, latents, Kernels(), strips, tmp_path, lambda: None)))
    assert expected.std() > 10
    assert np.abs(frames - expected.numpy()).max() < 0.51


@pytest.mark.parametrize("strips", [1, 3])
def test_encoding_matches_diffusers_with_no_seams(pair, strips):
    vae, peer, mean, std = pair
    video = torch.rand(9, 29 * vae.config.stride, 2 * vae.config.stride, 3) * 2 - 1
    expected = peer.encode(video.permute(3, 0, 1, 2)[None]).latent_dist.mode()[0]
    assert relative_error(encode(vae, video, Kernels(), strips, lambda: None) * std + mean, expected) < 1e-5
