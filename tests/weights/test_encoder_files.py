from dataclasses import asdict
from functools import partial

import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import UMT5Config, UMT5EncoderModel

from models.wan.text import TextEncoder, read_tokenizer
from models.wan.text_config import TextConfig
from models.wan.vae.config import WAN_2_2, VaeConfig
from models.wan.vae.headers import expected_vae_config, read_vae_config
from models.wan.vae.layers import fold_doubling, fold_time
from models.wan.vae.model import Vae
from models.wan.vae.names import layers
from shared.errors import UserError
from tests.measures import manifest, relative_error
from tests.weights.writers import MIXED, WRITERS, ggufs, marked, named, scaled
from tools.random_model import random_tensor, write_tokenizer

CPU = torch.device("cpu")
TINY = TextConfig(32, 256, 64, 256, 2, 4, 32)


def shapes_of(monkeypatch, module, tensors):
    monkeypatch.setattr(
        f"{module}.read_shapes", lambda path, **_: {name: tuple(shape) for name, shape in tensors.items()}
    )


@pytest.mark.parametrize(
    ("write", "naming"),
    [
        pytest.param(WRITERS["pth"], 1, id="original"),
        pytest.param(WRITERS["quanto-int8"], 1, id="quanto"),
        pytest.param(WRITERS["plain-e4m3"], 1, id="plain-fp8"),
        pytest.param(partial(scaled, suffix="scale_weight", shape=(), marker=0), 0, id="comfy"),
        pytest.param(partial(ggufs, kinds=["Q8_0", "Q5_0"], vocabulary=300), 2, id="gguf"),
        pytest.param(partial(marked, kinds=["int8-64"], extra="weight_peak"), 0, id="convrot"),
        pytest.param(partial(marked, kinds=["nvfp4", *MIXED], smoothed=True), 0, id="mixed-nvfp4-embedding"),
        pytest.param(partial(marked, kinds=["w6a8_int8"]), 0, id="w6a8"),
    ],
)
def test_a_text_encoder_file_matches_transformers_on_its_dequantised_weights(tmp_path, write, naming):
    weights = {named(name, naming): random_tensor(name, shape, torch.float32) for name, shape in TINY.shapes().items()}
    extras = {} if naming else {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    real = write(tmp_path / "umt5", weights | extras)
    peer = UMT5EncoderModel(UMT5Config(**asdict(TINY))).eval()
    tensors = {name: real[named(name, naming)] for name in TINY.shapes()}
    peer.load_state_dict(tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"]})
    write_tokenizer(tmp_path / "tokenizer")
    encoder, loaded = TextEncoder(tmp_path / "umt5", tmp_path / "tokenizer", CPU, torch.float32), []
    rows, _ = encoder.encode(
        "a cat walks", lambda *_: loaded.extend(p for p in encoder._encoder.parameters() if not p.is_meta)
    )
    assert relative_error(rows, peer(torch.tensor([[3, 4, 6, 1]])).last_hidden_state[0]) < 1e-5
    assert loaded == []  # as each layer is fetched, those before it are gone


def test_the_tokenizer_is_the_files_own_whatever_class_its_config_names(tmp_path):
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁a", "▁"]  # UMT5's order: T5 has <unk> third
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    assert read_tokenizer(tmp_path).encode("a 🦙").ids == [4, 5, 3]
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=r"tokenizer\.json.*Download it again"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("naming", ["original", "diffusers"])
def test_the_published_text_encoder_is_recognised(tmp_path, monkeypatch, naming):
    shapes_of(monkeypatch, "models.wan.text_config", manifest(f"umt5-xxl.{naming}")["tensors"])
    config, published = UMT5Config(**asdict(TextConfig.from_path(tmp_path))), manifest("umt5-xxl.diffusers")["config"]
    assert {name: getattr(config, name) for name in published} == published


def test_plain_t5_and_other_files_are_no_text_encoder(tmp_path):
    tensors = {name: torch.zeros(shape) for name, shape in TINY.shapes().items()}
    del tensors["encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"]
    for contents, message in [(tensors, "1 missing.*relative_attention_bias"), ({"x": torch.ones(1)}, "lacks")]:
        save_file(contents, tmp_path / "t5")
        with pytest.raises(UserError, match=f"not a whole UMT5 encoder.*{message}"):
            TextConfig.from_path(tmp_path / "t5")


@pytest.mark.parametrize(("version", "config"), [("2.1", VaeConfig()), ("2.2", WAN_2_2)])
def test_vae_names_and_shapes_are_those_of_the_manifests(tmp_path, monkeypatch, version, config):
    original, diffusers = (manifest(f"wan{version}-vae.{naming}") for naming in ("original", "diffusers"))
    assert {old: new for old, new, _ in layers(config)} == original["to_diffusers"]
    for published in (original, diffusers):
        shapes_of(monkeypatch, "models.wan.vae.headers", published["tensors"])
        assert read_vae_config(tmp_path) == config


@pytest.mark.parametrize(("version", "layout"), [("2.1", "pth"), ("2.2", "plain")])
def test_a_single_file_vae_becomes_the_diffusers_model(tmp_path, version, layout):
    config = manifest(f"wan{version}-vae.diffusers")["config"]
    peer = AutoencoderKLWan(**config | {"base_dim": 8, "decoder_base_dim": config["decoder_base_dim"] and 12})
    weights = {name: torch.randn_like(tensor) for name, tensor in peer.state_dict().items()}
    peer.load_state_dict(weights)
    stored = {old: weights[new] for old, new in manifest(f"wan{version}-vae.original")["to_diffusers"].items()}
    write = torch.save if layout == "pth" else save_file
    write(stored, tmp_path / "vae")
    vae, latent = Vae(tmp_path / "vae", CPU, torch.float32), torch.randn(config["z_dim"])
    fold_time(peer)
    fold_doubling(peer)
    torch.testing.assert_close(vae.model.state_dict(), peer.state_dict(), rtol=0, atol=0)
    mean, std = (torch.tensor(config[key]) for key in ("latents_mean", "latents_std"))
    assert torch.equal(vae.denormalise(latent), latent * std + mean)
    assert expected_vae_config(tmp_path / "vae", 16) == vae.config

    del stored["decoder.head.2.bias"]
    write(stored, tmp_path / "short")
    with pytest.raises(UserError, match=r"not a whole Wan VAE.*1 missing"):
        read_vae_config(tmp_path / "short")


def test_another_models_vae_is_refused(tmp_path):
    save_file({f"{half}.conv_in.weight": torch.zeros(8, 4, 3, 3) for half in ("encoder", "decoder")}, tmp_path / "vae")
    with pytest.raises(UserError, match="not a Wan VAE"):
        read_vae_config(tmp_path / "vae")
