import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.transformer import WanTransformer
from reelwright.render.disk_caches import block_cache
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.monitor import Monitor
from shared.weights.checkpoint import map_tensors, real_values
from shared.weights.precision import DTYPES, Precision
from tests.measures import relative_error
from tests.weights.writers import CONFIG, WRITERS, expected_from, load, marked, note, output, random_weights, velocity
from tools.random_weights import random_lora, random_rotated_int8

CPU = torch.device("cpu")
ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
LAYER = {"weight": torch.zeros(4, 256, dtype=torch.int8), "weight_scale": torch.ones(4, 1)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "wan2.2_i2v_high_noise_14B_int8_convrot.safetensors"


def save_layer(file, module, in_tensor=None, in_header=None, **others):
    tensors = LAYER | others | ({"comfy_quant": note(in_tensor)} if in_tensor else {})
    metadata = {"_quantization_metadata": json.dumps({"layers": in_header})} if in_header else None
    save_file({f"{module}.{name}": tensor for name, tensor in tensors.items()}, file, metadata)


@pytest.mark.parametrize(
    ("module", "in_tensor", "in_header", "rotation"),
    [
        ("q", ROTATED, None, 64),
        ("q", None, {"q": ROTATED}, 64),
        ("q", None, {"q": "int8_tensorwise"}, 1),
        ("q", {"format": "int8_tensorwise"}, {"q": ROTATED}, 64),
        ("q", ROTATED, {"q": {"format": "int8_tensorwise"}}, 1),
        ("q", {"quarot": True}, {"q": ROTATED}, 64),
        ("q", {"format": "int8_tensorwise", "params": {"convrot": True}}, None, 256),
        ("q", ROTATED | {"params": {"convrot_groupsize": 16}, "per_row": True, "orig_dtype": "float16"}, None, 64),
        ("model.diffusion_model.q", None, {"q": ROTATED}, 64),
        ("q", None, {"model.diffusion_model.q": ROTATED}, 64),
    ],
)
def test_either_marker_serves_and_the_header_wins(file, module, in_tensor, in_header, rotation):
    save_layer(file, module, in_tensor, in_header)
    assert len(map_tensors(file).get(f"{module}.rotation", [0])) == rotation


def test_each_shard_may_describe_its_own_layers(tmp_path):
    for module in "qk":
        save_layer(tmp_path / f"{module}.safetensors", module, in_header={module: ROTATED})
    index = {"weight_map": {f"{module}.weight": f"{module}.safetensors" for module in "qk"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert {"q.rotation", "k.rotation"} <= map_tensors(tmp_path).keys()


def test_a_marker_for_a_layer_that_is_not_there_is_refused(file):
    save_layer(file, "to_q", in_header={"q": ROTATED})
    with pytest.raises(UserError, match='marks "q" as int8_tensorwise, but has no such layer'):
        map_tensors(file)


def test_what_comfyui_keeps_for_activations_is_ignored(file):
    unused = {"input_scale": torch.ones(()), "comfy_attention.config": note({}), "scale_weight": torch.zeros(4, 1)}
    save_layer(file, "q", ROTATED, **unused)
    assert map_tensors(file).keys() == {"q.weight", "q.scale", "q.rotation"}


def test_an_unknown_tensor_beside_a_transformers_layer_is_refused(file):
    save_file(random_rotated_int8(CONFIG.shapes()) | {"blocks.0.ffn.0.weight_zero": torch.ones(512)}, file)
    with pytest.raises(UserError, match=r"1 unknown.*weight_zero"):
        TransformerConfig.from_path(file)


@pytest.mark.parametrize("layout", ["convrot", "nvfp4", "w6a8"])
def test_pre_quant_scale_multiplies_a_layers_input(file, tmp_path, layout):
    real, factors = WRITERS[layout](file, random_weights()), torch.rand(256)
    module = "model.diffusion_model." * (layout == "convrot") + "blocks.0.ffn.0"
    save_file(load_file(file) | {f"{module}.pre_quant_scale": factors}, tmp_path / "smoothed")
    real["blocks.0.ffn.0.weight"] *= factors
    assert relative_error(output(load(tmp_path / "smoothed")), expected_from(real)) < 1e-5


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4"])
def test_a_model_whose_matrices_were_padded_has_its_true_shapes(file, kind):
    config = replace(CONFIG, ffn_dim=200)
    real = marked(file, random_weights(config), [kind])
    assert TransformerConfig.from_path(file) == config
    assert relative_error(output(load(file, "fp32", 1, 1)), expected_from(real)) < 1e-5


@pytest.mark.parametrize("layout", ["convrot", "mixed", "mixed-smoothed"])
def test_a_lora_gives_the_output_of_merged_weights_from_any_place(file, tmp_path, layout):
    real, lora = WRITERS[layout](file, random_weights()), random_lora(CONFIG.shapes(), 16)
    for module, (rows, columns) in {"time_projection.1": (1536, 256), "head.head": (64, 256)}.items():
        lora[f"diffusion_model.{module}.lora_down.weight"] = torch.randn(16, columns) / 16
        lora[f"diffusion_model.{module}.lora_up.weight"] = torch.randn(rows, 16) / 4
        lora[f"diffusion_model.{module}.alpha"] = torch.tensor(2)
    save_file(lora, tmp_path / "lora.safetensors")
    without = expected_from(real)
    for key in (key for key in lora if key.endswith("alpha")):
        up, down = (lora[key.replace("alpha", f"lora_{role}.weight")].float() for role in ("up", "down"))
        real[key.removeprefix("diffusion_model.").replace("alpha", "weight")] += 4 / 8 * up @ down
    expected, loras = expected_from(real), [(tmp_path / "lora.safetensors", 4.0)]
    assert relative_error(without, expected) > 0.3
    for precision, limit in [("fp32", 1e-5), ("fp8", 0.05), ("int8", 0.02)]:
        resident = output(load(file, precision), loras)
        assert relative_error(resident, expected) < limit
        assert torch.equal(output(load(file, precision, 0, 1), loras), resident)


def test_the_random_rotated_model_runs_as_stored(file, home):
    save_file(random_rotated_int8(CONFIG.shapes()), file)
    expected = velocity(WanTransformer.from_state_dict(real_values(map_tensors(file), CPU, torch.float32)))
    assert relative_error(output(load(file, "int8", 0, 0)), expected) < 0.015
    assert not list(home.glob("cache/blocks/*"))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.02), ("int8", 0.03)])
def test_a_file_of_mixed_formats_streams_through_the_fused_kernels(file, precision, limit):
    expected, kernels = expected_from(WRITERS["mixed"](file, random_weights())), load_kernels(fused=True)
    types = Precision(DTYPES[precision], torch.bfloat16)
    loaded = LoadedTransformer(file, CONFIG, types, torch.device("cuda:0"), block_cache(), kernels)
    loaded.store.arrange(1, 1, Monitor())
    with loaded.running() as model:
        assert relative_error(velocity(model, Execution(kernels)).cpu(), expected) < limit
