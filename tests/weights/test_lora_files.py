import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file

from benchmarks import adapters
from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.lora import inspect_lora
from models.wan.names import official_name
from reelwright.render.disk_caches import block_cache
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.plain import FP8, Kernels, quantise
from shared.kernels.rotation import group_for
from shared.kernels.select import load_kernels
from shared.memory.graphs import Graphs
from shared.monitor import Monitor
from shared.weights.conversion import convert_block
from shared.weights.linear import Linear
from shared.weights.lora import LoraWeights, overlay
from shared.weights.lora_keys import Change
from shared.weights.precision import DTYPES, Precision
from tests.measures import relative_error
from tests.weights.writers import CONFIG, WRITERS, expected_from, load, output, random_weights, velocity
from tools.random_weights import random_lora

TEXT = TransformerConfig(dim=128, ffn_dim=96, heads=1, layers=4, text_dim=32, freq_dim=32)
IMAGE = replace(TEXT, layers=2, in_channels=36, image_dim=24)
CPU = torch.device("cpu")
Q = "blocks.0.self_attn.q"


def in_diffusers(module):
    return DIFFUSERS[f"{module}.weight"].removesuffix(".weight")


with torch.device("meta"):
    DIFFUSERS = {
        official_name(name): name
        for name in WanTransformer3DModel(num_layers=2, image_dim=24, added_kv_proj_dim=5120).state_dict()
    }
A_B, DOWN_UP = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
DIALECTS = {
    "comfy-a-b": (lambda m: f"diffusion_model.{m}", A_B),
    "comfy-down-up": (lambda m: f"diffusion_model.{m}", DOWN_UP),
    "no-prefix": (lambda m: m, ("lora_A.default.weight", "lora_B.default.weight")),
    "diffsynth": (lambda m: f"pipe.dit.{m}", ("lora_A.default.weight", "lora_B.default.weight")),
    "peft": (lambda m: f"base_model.model.{m}", A_B),
    "peft-diffusers": (lambda m: f"base_model.model.{in_diffusers(m)}", A_B),
    "diffusers": (lambda m: f"transformer.{in_diffusers(m)}", A_B),
    "kohya": (lambda m: f"lora_unet_{m.replace('.', '_')}", DOWN_UP),
    "wan-fun": (lambda m: f"lora_unet__{m.replace('.', '_')}", DOWN_UP),
    "lycoris": (lambda m: f"lycoris_{in_diffusers(m).replace('.', '_')}", DOWN_UP),
}


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name=None, metadata=None):
        path = tmp_path / (name or f"{len(list(tmp_path.iterdir()))}.safetensors")
        save_file(tensors, path, metadata)
        return path

    return save


def low_rank(weights, dialect="comfy-down-up", alpha=None, factor=lambda module, rank: 1.0):
    """A LoRA on every matrix and convolution, of varying rank, and what it adds to each."""
    (spelled, (down_key, up_key)), tensors, deltas = DIALECTS[dialect], {}, {}
    for index, (name, weight) in enumerate(weights.items()):
        if weight.ndim in (2, 5):
            module, rank = name.removesuffix(".weight"), 2 + index % 3
            down = torch.randn(rank, *weight.shape[1:]) * weight[0].numel() ** -0.5
            up = 0.2 * torch.randn(len(weight), rank, *[1] * (weight.ndim - 2))
            tensors |= {f"{spelled(module)}.{down_key}": down, f"{spelled(module)}.{up_key}": up}
            if alpha is not None:
                tensors[f"{spelled(module)}.alpha"] = alpha.clone()
            scale = factor(module, rank) if alpha is None else float(alpha) / rank
            deltas[name] = scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    return tensors, deltas


def full_deltas(weights):
    tensors, deltas = {}, {}
    matrices = ("patch_embedding.weight", "head.head.weight", "blocks.1.ffn.0.weight", "blocks.1.ffn.2.weight")
    for name, weight in weights.items():
        if weight.ndim in (1, 3) or name in matrices:
            key = name.replace(".weight", ".diff").replace(".bias", ".lora_B.bias" if ".ffn." in name else ".diff_b")
            key = key.replace(".modulation", ".modulation.diff" if "blocks.1" in name else ".diff_m")
            tensors[f"diffusion_model.{key}"] = deltas[name] = 0.03 * torch.randn_like(weight)
    return tensors, deltas


def merged(weights, *changes):
    return {
        name: t + sum(strength * deltas.get(name, 0) for deltas, strength in changes) for name, t in weights.items()
    }


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_equals_the_merged_weights(saved, dialect):
    weights, monitor = random_weights(IMAGE), Monitor()
    alpha = {"comfy-down-up": torch.tensor(8), "kohya": torch.tensor(1.5).half()}.get(dialect)
    tensors, deltas = low_rank(weights, dialect, alpha)
    result = output(load(saved(weights)), [(saved(tensors), 0.7)], monitor)
    assert relative_error(result, expected_from(merged(weights, (deltas, 0.7)))) < 1e-5
    assert monitor.notices == []


def test_control_blocks_take_a_lora(saved):
    weights = random_weights(replace(TEXT, control_channels=96, vace_layers=(0, 2)))
    tensors, deltas = low_rank(weights, "no-prefix")
    result = output(load(saved(weights), "fp32", 1, 2), [(saved(tensors), 1.0)])
    assert relative_error(result, expected_from(merged(weights, (deltas, 1.0)))) < 1e-5


@pytest.mark.parametrize("where", ["header", "beside", "another's"])
@pytest.mark.parametrize("stabilised", [False, True])
def test_alpha_outside_the_tensors(saved, tmp_path, where, stabilised):
    def factor(module, rank):
        return 1.0 if where == "another's" else (5 if module.endswith("attn.q") else 2) / rank ** (1 - stabilised / 2)

    weights = random_weights(IMAGE)
    tensors, deltas = low_rank(weights, "peft-diffusers" if where == "beside" else "diffusers", factor=factor)
    config, metadata = {"r": 4, "lora_alpha": 2, "alpha_pattern": {"to_q": 5}, "use_rslora": stabilised}, None
    if where == "header":
        metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": v for key, v in config.items()})}
    else:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    result = output(load(saved(weights)), [(saved(tensors, metadata=metadata), 1.0)])
    assert relative_error(result, expected_from(merged(weights, (deltas, 1.0)))) < 1e-5


@pytest.mark.parametrize("layout", ["comfy", "scaled-older", "gguf-k"])
def test_several_loras_with_full_deltas_on_any_file(saved, tmp_path, layout):
    weights, monitor = WRITERS[layout](tmp_path / "model", random_weights()), Monitor()
    (pairs, first), (diffs, second) = low_rank(weights, alpha=torch.tensor(1.0)), full_deltas(weights)
    other, third = low_rank(weights, "kohya")
    loras = [(saved(pairs | diffs), 0.8), (saved(other), -0.5), (saved(diffs), 0.3)]
    expected = expected_from(merged(weights, (first, 0.8), (second, 1.1), (third, -0.5)))
    assert relative_error(output(load(tmp_path / "model", "fp32", 0, 1), loras, monitor), expected) < 1e-5
    assert monitor.notices == []


@pytest.mark.parametrize(("dtype", "limit"), [(FP8, 0.04), (torch.int8, 0.01)])
@pytest.mark.parametrize("shape", [(64, 64), (48, 80)])
def test_a_quantised_layer_gives_its_own_output_plus_a_lora_too_small_to_merge(dtype, limit, shape):
    base, x = (
        {"q.weight": torch.randn(shape), "q.bias": torch.randn(shape[0])},
        quantise(torch.randn(9, shape[1]), dtype, group_for(shape[1]) if dtype == torch.int8 else 1),
    )
    factors = {"down": torch.randn(4, shape[1]), "up": torch.randn(shape[0], 4)}
    lora = LoraWeights(factors, {"q.weight": Change({"down": "down", "up": "up"})}, 1e-4)
    converted = convert_block(base, dtype, torch.float32, CPU)
    without, adapted = (
        Linear({name[2:]: tensor for name, tensor in (converted | extra).items()})(x, Kernels())
        for extra in ({}, overlay([lora], "", base, Precision(dtype, torch.float32), CPU))
    )
    assert relative_error(adapted - without, 1e-4 * x.float() @ factors["down"].T @ factors["up"].T) < limit


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8", "int8"])
def test_a_lora_is_the_same_wherever_blocks_live_and_leaves_no_trace(saved, monkeypatch, precision):
    weights = random_weights(TEXT)
    tensors = low_rank(weights)[0] | full_deltas(weights)[0]
    loras = [(saved({key: tensor for key, tensor in tensors.items() if "blocks.2." not in key}), 1.0)]
    loaded = load(saved(weights), precision)
    base, adapted = output(loaded), output(loaded, loras)
    assert relative_error(adapted, base) > 0.1
    for resident, pinned in [(2, 2), (0, 4), (0, 0), (4, 0)]:
        loaded.store.arrange(resident, pinned, Monitor())
        with loaded.running(loras) as model:
            assert torch.equal(velocity(model), adapted)
            assert torch.equal(velocity(model), adapted)
        assert torch.equal(output(loaded), base)
    assert torch.equal(output(loaded, [(loras[0][0], 0.0)]), base)
    monkeypatch.setattr("shared.streamed_model.moved_by_mmgp", lambda blocks, profile: nullcontext(blocks))
    with loaded.running_under_mmgp(4, loras) as model:
        assert torch.equal(velocity(model), adapted)


def test_a_slot_is_one_recording_for_all_blocks_and_none_outlives_its_loras(saved):
    """Graphs keeps a recording for each block object."""
    loaded, lora, seen = load(saved(random_weights(TEXT)), "fp8", 0, 3), saved(random_lora(TEXT.shapes(), 8)), set()
    for runs, loras in enumerate([[], [(lora, 1.0)], [(lora, 0.5)]], start=1):
        with loaded.running(loras) as model:
            seen |= {*model.blocks, *model.blocks}
        assert len(seen) == 2 * runs


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "precision"), [("kijai", "fp8"), ("lightx2v-int8", "int8"), ("gguf-k", "bf16")])
def test_loras_with_graphs_and_streaming_on_a_card(saved, tmp_path, layout, precision):
    config, types = replace(CONFIG, layers=4), Precision(DTYPES[precision], torch.bfloat16)
    weights = WRITERS[layout](tmp_path / "model", random_weights(config))
    tensors, deltas = low_rank(weights)
    loaded = LoadedTransformer(tmp_path / "model", config, types, torch.device("cuda:0"), block_cache())
    for strength in (0.0, 1.0, 0.0):
        loras, results = [(saved(tensors), strength)], []
        for resident, pinned, graphs in [(4, 0, False), (4, 0, True), (1, 1, True), (0, 4, False)]:
            loaded.store.arrange(resident, pinned, Monitor())
            run = Execution(load_kernels(fused=True))
            run = replace(run, graphs=Graphs()) if graphs else run
            with loaded.running(loras) as model:
                results += [velocity(model, run), velocity(model, run)]
        assert all(torch.equal(result, results[0]) for result in results)
        assert relative_error(results[0], expected_from(merged(weights, (deltas, strength)))) < 0.08


def test_what_has_no_target_is_counted_in_one_notice(saved):
    donor, weights, monitor = random_weights(IMAGE), random_weights(TEXT), Monitor()
    tensors, deltas = low_rank(donor)
    lora = saved(tensors | {"lora_te_encoder_block_0_q.alpha": torch.ones(()), "step": torch.ones(1)}, "a.safetensors")
    del deltas["patch_embedding.weight"]
    result = output(load(saved(weights)), [(lora, 1.0)], monitor)
    assert relative_error(result, expected_from(merged(weights, (deltas, 1.0)))) < 1e-5
    (notice,) = monitor.notices
    assert inspect_lora(lora, TEXT).notices == (notice,)
    for part in ('"a.safetensors"', "12 for an image branch", "2 that match nothing", "2 for other input channels"):
        assert part in notice


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({f"{Q}.lora_A.weight": (4, 5120), f"{Q}.lora_B.weight": (5120, 4)}, "width 5120, but this one has width 128"),
        ({"blocks.0.ffn.0.lora_A.weight": (4, 128), "blocks.0.ffn.0.lora_B.weight": (512, 4)}, r"of \[512, 128\]"),
        ({"blocks.0.norm3.diff": (64,)}, r"of \[64\]"),
        ({f"{Q}.diff_b": (128,), "blocks.39.norm3.diff": (128,)}, "at least 40 blocks"),
        ({"transformer.single_blocks.0.linear1.lora_A.weight": (4, 128)}, "changes nothing.*single_blocks"),
        ({f"{Q}.weight": (128, 128)}, "changes nothing"),
        ({}, "changes nothing"),
        ({f"{Q}.lora_A.weight": (4, 128)}, "no fitting partner"),
        ({f"{Q}.lora_A.weight": (4, 128), f"{Q}.lora_B.weight": (128, 8)}, "no fitting partner"),
        ({f"{Q}.alpha": ()}, "no fitting partner"),
        ({f"{Q}.lora_A.one.weight": (4, 128), f"{Q}.lora_A.two.weight": (4, 128)}, "holds both"),
        ({f"{Q}.dora_scale": (128, 1)}, "DoRA"),
        ({f"{Q}.lora_A.scale_weight": ()}, "quantised"),
    ],
)
def test_a_lora_that_cannot_be_applied_whole_is_refused(saved, shapes, message):
    path = saved({key: torch.zeros(shape) for key, shape in shapes.items()}, "harbour.safetensors")
    with pytest.raises(UserError, match=f'lora "harbour.safetensors".*{message}'):
        inspect_lora(path, TEXT)


def test_a_packed_lora_is_refused(tmp_path):
    WRITERS["gguf"](tmp_path / "a.gguf", {f"{Q}.lora_A.weight": torch.ones(4, 256)})
    with pytest.raises(UserError, match="quantised adapter"):
        inspect_lora(tmp_path / "a.gguf", CONFIG)


def test_the_header_tells_what_a_lora_adds_to_a_block(saved):
    weights = random_weights(TEXT)
    lora = saved(low_rank(weights)[0] | full_deltas(weights)[0])
    with load(saved(weights), "bf16", 0, 4).running([(lora, 1.0)]) as model:
        largest = max(layout.bytes for layout, _ in model.blocks._extras.values())
    assert largest <= inspect_lora(lora, TEXT).block_bytes < 1.15 * largest


def test_the_benchmark_runs_at_toy_size(capsys):
    adapters.main(replace(CONFIG, layers=1), (1, 16, 1, 4, 4), "cpu", lambda work, repeats: 1.0)
    differences = [json.loads(line)["difference"] for line in capsys.readouterr().out.splitlines()]
    assert min(differences[:4]) > 0.01  # the LoRA has an effect
    assert differences[4:] == [0] * 4  # and packing has none
