"""`part_sizes` against the tensors that the parts really keep alive, at the real widths on the meta device."""

from functools import partial

import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3

from models.h3 import part_sizes
from models.h3.config import TransformerConfig
from models.h3.sparse import VedaAttention
from models.h3.vae import VideoVae
from models.h3.vae_audio import empty_decoder
from models.h3.vae_config import AudioVaeConfig
from shared.attention.sparse.sparsity import Sparsity
from shared.kernels.int8_attention.scheme import RTX
from shared.weights.stored import PLAIN
from tests.memory.test_footprint import LiveBytes, no_collector  # noqa: F401 (a fixture)
from tools.h3_layouts import original_vae
from tools.random_h3_comfy import write_safetensors
from tools.random_veda import write_predictor

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_collector")]

META = torch.device("meta")
CONFIG = TransformerConfig(layers=1)
meta = partial(torch.empty, device=META)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The video VAE has two blocks, and its file no data."""
    folder = tmp_path_factory.mktemp("real-widths")
    with META:
        vae = AutoencoderKLMiniMaxH3(decoder_num_layers=2)
        tensors = original_vae(vae.state_dict(), vae.config)
    write_safetensors(folder / "vae.safetensors", {name: tensor.half() for name, tensor in tensors.items()})
    predictor = write_predictor(folder / "veda.safetensors", CONFIG.layers, CONFIG.heads)
    return {"vae": folder / "vae.safetensors", "audio_vae": folder / "absent", "veda_predictor": predictor}


@pytest.mark.parametrize("strips", [1, 2])
def test_decoding_stays_below_its_size(files, monkeypatch, strips):
    height, width = 768, 1344  # where decoding takes more than encoding
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, **_: torch.empty_like(query))
    monkeypatch.setattr(VideoVae, "_to_bytes", lambda vae, frame: None)
    vae = VideoVae(files["vae"], META, torch.float16)
    with LiveBytes() as tensors:
        list(vae.decode(torch.zeros(24, 12, height // 16, width // 16), PLAIN, strips, None, lambda *_: None))
    predicted = part_sizes.vae_peak_bytes(files, CONFIG, height, width, 2, strips, encodes=False)
    assert tensors.peak < predicted < 1.5 * tensors.peak


def test_encoding_and_the_longest_sound_stay_below_the_size_for_the_smallest_clip(files):
    vae = VideoVae(files["vae"], META, torch.float16)._model
    with LiveBytes() as encoding, torch.no_grad():
        vae.encoder.to_empty(device=META)(meta(1, 3, 1, 256, 256))
    decoder = empty_decoder(AudioVaeConfig())
    with LiveBytes() as sound, torch.no_grad():
        decoder.to_empty(device=META)(meta(1, 32, 603))
    assert max(encoding.peak, sound.peak) < part_sizes.vae_peak_bytes(files, CONFIG, 32, 32, 2, 2, encodes=True)


def test_veda_stays_just_below_its_size_and_never_reads_a_value_on_the_host(files, monkeypatch):
    jit = pytest.importorskip("triton.runtime.jit")
    from shared.kernels.int8_attention import launch

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: None)
    monkeypatch.setattr("shared.attention.sparse.method.kernels_for", lambda device: (launch, RTX))
    grid, leading = (37, 24, 42), 914
    rows = leading + 37 * 24 * 42
    veda = VedaAttention(Sparsity("veda", 0.1), grid, leading, META, files["veda_predictor"])
    k, v = (meta(1, rows, CONFIG.heads, 128, dtype=torch.bfloat16) for _ in "kv")
    with LiveBytes() as tensors:
        veda.prepare(0, k, v)(torch.empty_like(k), 0)
    assert tensors.peak < part_sizes.veda_working_bytes(files, CONFIG, grid, rows, 2) < 1.3 * tensors.peak
