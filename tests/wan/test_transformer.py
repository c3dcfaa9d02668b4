import json

import pytest
import torch
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from safetensors import safe_open

from reelwright import WanTransformer
from shared.errors import UserError
from shared.execution import Execution
from shared.weights.linear import within
from tests.measures import DATA, manifest, relative_error
from tools.random_model import random_tensor

MANIFESTS = sorted(path.name.removesuffix(".json.gz") for path in (DATA / "manifests").glob("wan*b*.json.gz"))
TINY = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 16, "ffn_dim": 40, "num_layers": 4}


def golden(name):
    with safe_open(DATA / "golden" / f"{name}.safetensors", "pt") as file:
        names = file.keys()
        return {key: file.get_tensor(key).float() for key in names}, json.loads(file.metadata()["config"])


def manifest_tensors(name, table="tensors"):
    return {key: torch.empty(shape, device="meta") for key, shape in manifest(name).get(table, {}).items()}


def randomised(peer):
    peer.load_state_dict({name: random_tensor(name, t.shape, t.dtype) for name, t in peer.state_dict().items()})
    return peer.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["t2v", "i2v"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 5.8e-3)])
def test_official_golden(name, dtype, limit):
    tensors, config = golden(name)
    weights = {key: tensor.to(dtype) for key, tensor in within(tensors, "weights").items()}
    model = WanTransformer.from_state_dict(weights, heads=config["num_heads"])
    latents = torch.cat([tensors[key] for key in ("input.x", "input.y") if key in tensors], 1)
    velocity = model(latents, tensors["input.t"], tensors["input.context"], tensors.get("input.clip_fea"))
    assert relative_error(velocity, tensors["expected.output"]) < limit


@pytest.mark.parametrize("name", MANIFESTS)
def test_loading_consumes_exactly_the_manifest(name):
    tensors, unused = manifest_tensors(name), manifest_tensors(name, "published_extra")
    model = WanTransformer.from_state_dict(tensors | unused)
    assert sorted(p.shape for p in model.parameters()) == sorted(t.shape for t in tensors.values())
    assert model.config.heads == model.config.dim // 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("blocks.7.ffn.2.bias"), r'1 missing \(first: "blocks.7.ffn.2.bias"\)'),
        (lambda t: t.update({"control_adapter.conv.weight": torch.empty(1)}), "1 unknown.*control_adapter"),
        (lambda t: t.update({"blocks.3.norm3.bias": torch.empty(7)}), "wrong shape.*blocks.3.norm3.bias"),
        (lambda t: t.clear(), "not a Wan transformer"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(change, message):
    tensors = manifest_tensors("wan2.1-t2v-1.3b.original")
    change(tensors)
    with pytest.raises(UserError, match=message):
        WanTransformer.from_state_dict(tensors)


def test_a_batch_with_a_timestep_per_frame_matches_diffusers():
    peer = randomised(WanTransformer3DModel(**TINY))
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in peer.state_dict().items()}
    latents, text = torch.randn(2, 16, 3, 4, 6), torch.randn(2, 512, 16)
    timestep = torch.tensor([[0.0, 937, 937], [12, 500, 999]])
    expected = peer(latents, timestep.repeat_interleave(6, 1), text).sample
    assert relative_error(WanTransformer.from_state_dict(prefixed, heads=2)(latents, timestep, text), expected) < 2e-5


def test_control_blocks_match_diffusers():
    peer = randomised(WanVACETransformer3DModel(**TINY, vace_layers=[0, 3]))
    latents, control, text = torch.randn(1, 16, 2, 4, 6), torch.randn(1, 96, 2, 4, 6), torch.randn(1, 512, 16)
    timestep = torch.tensor([681.0])
    expected = peer(latents, timestep, text, None, control, torch.tensor([0.7, 0.7])).sample
    model = WanTransformer.from_state_dict(peer.state_dict(), heads=2, vace_layers=[0, 3])
    assert relative_error(model(latents, timestep, text, control=control, control_scale=0.7), expected) < 2e-5


@pytest.mark.parametrize("run", [Execution(chunk=5), Execution(chunk=17, together=True)])
def test_chunks_and_shared_loads_change_nothing(run):
    model = WanTransformer.from_state_dict(randomised(WanTransformer3DModel(**TINY)).state_dict(), heads=2)
    latents, text, timestep = torch.randn(2, 16, 3, 4, 6), torch.randn(2, 9, 16), torch.rand(2, 3) * 1000
    chunked = model.predict(latents, model.embed_time(timestep), model.embed_text(text), run)
    assert relative_error(chunked, model(latents, timestep, text)) < 2e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents": torch.zeros(1, 36, 1, 4, 4)}, "latents must be"),
        ({"latents": torch.zeros(1, 16, 1, 3, 4)}, "even H"),
        ({"timestep": torch.zeros(1, 5)}, "timestep must be"),
        ({"text": torch.zeros(1, 513, 16)}, "at most 512"),
        ({"clip": torch.zeros(1, 257, 8)}, "takes no clip"),
        ({"control": torch.zeros(1, 96, 1, 4, 4)}, "no control"),
    ],
)
def test_a_call_that_the_model_cannot_honour_is_refused(change, message):
    model = WanTransformer.from_state_dict(WanTransformer3DModel(**TINY).state_dict(), heads=2)
    call = {"latents": torch.zeros(1, 16, 1, 4, 4), "timestep": torch.ones(1), "text": torch.zeros(1, 3, 16)}
    with pytest.raises(UserError, match=message):
        model(**call | change)
