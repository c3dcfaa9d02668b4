"""`use_in_diffusers`, against diffusers' own attention on tiny random models."""

import copy
import json
import runpy
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from PIL import Image

from benchmarks import in_diffusers
from benchmarks.timing import relative_error
from reelwright import UserError
from reelwright.attention import use_in_diffusers
from shared.attention import diffusers_processor
from tools.random_model import TINY

EXAMPLE = Path(__file__).parents[2] / "examples" / "in_diffusers.py"
WITH_IMAGE = {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 64}
FACES = {
    "in_channels": 36,
    "latent_channels": 16,
    "image_dim": 32,
    "motion_encoder_channel_sizes": {"4": 16, "8": 16, "16": 16},
    "motion_encoder_size": 16,
    "motion_style_dim": 8,
    "motion_dim": 4,
    "motion_encoder_dim": 16,
    "face_encoder_hidden_dim": 16,
    "face_encoder_num_heads": 2,
    "inject_face_latents_blocks": 2,
}
# Each model's class, its config, the shapes of its further inputs, and its count of self-attention layers.
MODELS = {
    "t2v": ("WanTransformer3DModel", {}, {}, 2),
    "i2v": ("WanTransformer3DModel", WITH_IMAGE, {"encoder_hidden_states_image": (2, 257, 32)}, 2),
    "vace": ("WanVACETransformer3DModel", {"vace_layers": [0]}, {"control_hidden_states": (2, 96, 3, 8, 12)}, 3),
    "chronoedit": ("ChronoEditTransformer3DModel", WITH_IMAGE, {"encoder_hidden_states_image": (2, 257, 32)}, 2),
    "animate": (
        "WanAnimateTransformer3DModel",
        FACES,
        {"pose_hidden_states": (2, 16, 2, 8, 12), "face_pixel_values": (2, 3, 5, 16, 16)},
        2,
    ),
}


def tiny(kind="t2v", device="cpu", dtype=torch.float32, **changes):
    """A model, and a function that runs it, or another model, on fixed inputs with a batch of two."""
    name, config, shapes, _ = MODELS[kind]
    model = getattr(diffusers, name)(**TINY | config | changes).eval().requires_grad_(False)
    torch.nn.Module.to(model, device, dtype)
    shapes = {"hidden_states": (2, model.config.in_channels, 3, 8, 12), "encoder_hidden_states": (2, 512, 32)} | shapes
    inputs = {key: torch.randn(shape).to(device, dtype) for key, shape in shapes.items()}
    timestep = torch.tensor([937.0, 400.0], device=device)
    return model, lambda model=model: model(**inputs, timestep=timestep).sample


@pytest.fixture
def calls(spy):
    return spy(diffusers_processor, "pay_attention")


@pytest.mark.filterwarnings("error:::shared.attention.diffusers_processor")
@pytest.mark.parametrize("kind", MODELS)
def test_every_self_attention_layer_runs_ours_and_matches_diffusers(kind, calls):
    model, run = tiny(kind)
    expected = run()
    use_in_diffusers(model)
    assert relative_error(run(), expected) < 1e-5
    assert len(calls) == MODELS[kind][3]
    use_in_diffusers(model, "INT8")
    assert 1e-5 < relative_error(run(), expected) < 0.02


def test_it_is_undone_exactly_and_touches_no_other_model(calls):
    model, run = tiny()
    other = copy.deepcopy(model)
    expected, processors, names = run(), model.attn_processors, list(model.state_dict())
    use_in_diffusers(model, "sdpa")
    use_in_diffusers(model, "int8")
    assert list(model.state_dict()) == names
    assert torch.equal(run(other), expected)
    for _ in range(2):
        use_in_diffusers(model, None)
        assert model.attn_processors == processors
    assert torch.equal(run(), expected) and not calls


@torch.no_grad()
def test_it_works_with_fused_projections_and_offloading(calls):
    model, run = tiny()
    expected = run()
    use_in_diffusers(model)
    model.fuse_qkv_projections()
    apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level")
    assert relative_error(run(), expected) < 1e-5 and len(calls) == 2


@pytest.mark.slow
def test_it_works_in_compiled_blocks(calls):
    model, run = tiny(num_layers=1)
    expected = run()
    use_in_diffusers(model)
    model.blocks[0].attn1.compile(backend="eager")
    assert relative_error(run(), expected) < 1e-5 and len(calls) == 1


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(autocast, calls):
    model, run = tiny(dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        expected = run()
        use_in_diffusers(model)
        assert relative_error(run(), expected) < 0.02
    assert {x.dtype for call in calls for x in call} == {torch.bfloat16}


def test_training_falls_back_with_a_warning_and_gives_the_same_gradients():
    model, run = tiny()
    weight = model.blocks[0].attn1.to_q.weight.requires_grad_()
    [expected] = torch.autograd.grad(run().square().sum(), weight)
    use_in_diffusers(model, "int8")
    with pytest.warns(UserWarning, match='"int8" cannot take a call that needs gradients, so "sdpa" ran'):
        [gradient] = torch.autograd.grad(run().square().sum(), weight)
    assert relative_error(gradient, expected) < 1e-4


def test_a_mask_is_not_dropped():
    model, _ = tiny()
    layer = model.blocks[0].attn1
    call = torch.randn(1, 4, 64), None, torch.eye(4, dtype=torch.bool), model.rope(torch.empty(1, 16, 1, 4, 4))
    expected = layer(*call)
    use_in_diffusers(model)
    with pytest.warns(UserWarning, match="Diffusers ran"):
        assert torch.equal(layer(*call), expected)


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("fastest", "is unknown. Choose one of: auto, sdpa, int8"),
        (8, "is unknown"),
        ("sol", "is sparse"),
        ("veda", "is sparse"),
        ("sage3", "not installed. Install sageattn3"),
    ],
)
def test_a_bad_mode_is_refused_and_changes_nothing(mode, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattn3", None)
    model, _ = tiny()
    processors = model.attn_processors
    with pytest.raises(UserError, match=words):
        use_in_diffusers(model, mode)
    assert model.attn_processors == processors


def test_what_is_no_wan_transformer_is_refused():
    with pytest.raises(UserError, match=r"not a WanPipeline\. Pass pipe\.transformer"):
        use_in_diffusers(diffusers.WanPipeline(None, None, None, None))
    ltx = diffusers.LTXVideoTransformer3DModel(num_attention_heads=1, num_layers=1, cross_attention_dim=64)
    with pytest.raises(UserError, match="LTXVideoTransformer3DModel is not supported"):
        use_in_diffusers(ltx)


def test_a_custom_processor_is_refused_and_nothing_changes():
    class Guided(WanAttnProcessor):
        pass

    model, _ = tiny()
    model.blocks[0].attn2.set_processor(Guided())  # cross-attention is left alone, so this one is no obstacle
    model.blocks[1].attn1.set_processor(Guided())
    processors = model.attn_processors
    with pytest.raises(UserError, match=r"blocks\.1\.attn1 has the custom processor Guided"):
        use_in_diffusers(model)
    assert model.attn_processors == processors


def test_context_parallelism_is_refused_whether_it_comes_first_or_last():
    """Or each rank would attend to its own tokens alone. `enable_parallelism` marks the processors like this."""
    model, run = tiny()
    processor = model.blocks[0].attn1.processor
    processor._parallel_config = object()
    with pytest.raises(UserError, match="context parallelism"):
        use_in_diffusers(model)
    processor._parallel_config = None
    use_in_diffusers(model)
    assert model.blocks[0].attn1.processor._parallel_config is None
    model.blocks[0].attn1.processor._parallel_config = object()
    with pytest.raises(UserError, match="context parallelism"):
        run()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:::shared.attention.diffusers_processor")
@pytest.mark.parametrize("mode", ["auto", "int8", "sdpa"])
@pytest.mark.parametrize("kind", ["t2v", "i2v", "vace"])
def test_on_a_card(kind, mode, calls):
    added = {"added_kv_proj_dim": 256} if kind == "i2v" else {}
    model, run = tiny(kind, "cuda", torch.bfloat16, attention_head_dim=128, **added)
    expected = run()
    use_in_diffusers(model, mode)
    assert relative_error(run(), expected) < 0.03 and len(calls) == MODELS[kind][3]


def test_the_benchmark_at_its_toy_size(capsys):
    in_diffusers.main(["toy", "--mode", "int8"])
    default, ours = map(json.loads, capsys.readouterr().out.splitlines())
    assert ours["attention"] == "int8" and 0 < ours["difference"] < 0.02
    assert ours["speedup"] == pytest.approx(default["seconds"] / ours["seconds"], rel=0.01)


def test_the_example(tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    runpy.run_path(str(EXAMPLE))
    with Image.open("in_diffusers.gif") as clip:
        assert (clip.size, clip.n_frames) == ((128, 128), 5)
    assert calls
