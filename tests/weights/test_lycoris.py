"""LoKr and LoHa adapters, against weights with their products merged in."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from models.wan.loading import LoadedTransformer
from models.wan.lora import inspect_lora
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render.disk_caches import block_cache
from reelwright.runner import Runner
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.plain import FP8, Kernels, quantise
from shared.kernels.select import load_kernels
from shared.memory.graphs import Graphs
from shared.monitor import Monitor
from shared.weights.conversion import convert_block, encoding_of
from shared.weights.linear import Linear, within
from shared.weights.lora import LoraWeights, overlay
from shared.weights.lora_keys import Change
from shared.weights.lora_shapes import working_bytes
from shared.weights.precision import DTYPES, Precision
from tests.measures import psnr, read_pngs, relative_error
from tests.weights.test_lora_files import CPU, IMAGE, TEXT, Q, in_diffusers, low_rank, merged
from tests.weights.test_whole_jobs import define
from tests.weights.writers import CONFIG, WRITERS, expected_from, load, output, random_weights, velocity

ALPHA = 3.0


def product(role, rows, columns, rank):
    up, down = torch.randn(rows, rank), torch.randn(rank, columns) / rank**0.5
    return {f"{role}_a": up, f"{role}_b": down}, up @ down


def lokr(decomposed):
    """A LoKr of factor 4, with the factors that are named stored as low-rank products."""

    def make(shape):
        tensors, factors = {}, []
        for role, size in [("lokr_w1", (4, 4)), ("lokr_w2", (shape[0] // 4, shape[1:].numel() // 4))]:
            parts, whole = product(role, *size, rank=2)
            factors.append(whole)
            if role in decomposed:
                tensors |= parts
            else:  # a convolution's second factor keeps the kernel's axes
                tensors[role] = whole.view(size[0], -1, *shape[2:]) if role == "lokr_w2" else whole
        return tensors, torch.kron(*factors), 2 if decomposed else None

    return make


def loha(rank):
    def make(shape):
        (first, one), (second, other) = (product(f"hada_w{n}", shape[0], shape[1:].numel(), rank) for n in (1, 2))
        return first | second, one * other, rank

    return make


KINDS = {
    "lokr-whole": lokr([]),
    "lokr-w2": lokr(["lokr_w2"]),
    "lokr-w1": lokr(["lokr_w1"]),
    "lokr-both": lokr(["lokr_w1", "lokr_w2"]),
    "loha-2": loha(2),
    "loha-16": loha(16),  # too high a rank to run as a low-rank product
}


def half_converted(module):
    """ai-toolkit renames Diffusers' modules by replacing text, which misses the names that hold a dot."""
    name = in_diffusers(module).replace(".", "_").replace("attn1", "self_attn").replace("attn2", "cross_attn")
    for old, new in [("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("add_k_proj", "k_img"), ("add_v_proj", "v_img")]:
        name = name.replace(old, new)
    return f"lycoris_{name}"


TRAINERS = {
    "musubi-tuner": lambda m: f"lora_unet_{m.replace('.', '_')}",
    "simpletuner": lambda m: f"lycoris_{in_diffusers(m).replace('.', '_')}",
    "ai-toolkit": lambda m: f"diffusion_model.{m}",
    "ai-toolkit-older": half_converted,
    "onetrainer": lambda m: f"transformer.{in_diffusers(m)}",
    "onetrainer-older": lambda m: f"lora_transformer_{in_diffusers(m).replace('.', '_')}",
    "peft": lambda m: f"base_model.model.{in_diffusers(m)}",
}


def write_adapter(path, weights, kind, spelled=TRAINERS["musubi-tuner"]):
    """Writes an adapter for every matrix and convolution. Returns what it adds to each."""
    tensors, deltas = {}, {}
    for name, weight in weights.items():
        if weight.ndim in (2, 5):
            factors, delta, rank = KINDS[kind](weight.shape)
            size = 0.2 * weight[0].numel() ** -0.5
            factors[min(factors)] = factors[min(factors)] * size
            # ai-toolkit's alpha for whole factors is so large that it overflows fp16.
            factors["alpha"] = torch.tensor(ALPHA if rank else 1e10).half()
            tensors |= {f"{spelled(name.removesuffix('.weight'))}.{role}": t for role, t in factors.items()}
            deltas[name] = delta.view_as(weight) * size * (ALPHA / rank if rank else 1)
    save_file(tensors, path)
    return deltas


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "harbour.safetensors"


@pytest.mark.parametrize(("trainer", "kind"), list(zip(TRAINERS, [*KINDS, "loha-2"], strict=True)))
def test_each_trainers_file_equals_the_merged_weights(model, adapter, monkeypatch, trainer, kind):
    monkeypatch.setattr("shared.weights.lycoris.PIECE", 5 * 128)  # so that tokens and rows come in several pieces
    weights, monitor = random_weights(IMAGE), Monitor()
    save_file(weights, model)
    deltas = write_adapter(adapter, weights, kind, TRAINERS[trainer])
    expected = expected_from(merged(weights, (deltas, -0.7)))
    assert relative_error(output(load(model), [(adapter, -0.7)], monitor), expected) < 1e-5
    assert relative_error(expected_from(weights), expected) > 0.01
    assert monitor.notices == []


@pytest.mark.parametrize(("kind", "scale"), [("lokr-whole", 3 / 8), ("lokr-w2", 3 / 2), ("loha-2", 3 / 2)])
def test_pefts_config_scales_even_whole_factors(model, adapter, kind, scale):
    save_file(weights := random_weights(TEXT), model)
    factors, delta, _ = KINDS[kind](weights[f"{Q}.weight"].shape)
    save_file({f"base_model.model.blocks.0.attn1.to_q.{role}": t for role, t in factors.items()}, adapter)
    adapter.with_name("adapter_config.json").write_text(json.dumps({"r": 2 if scale > 1 else 8, "alpha": 3}))
    expected = expected_from(merged(weights, ({f"{Q}.weight": delta}, 0.02 * scale)))
    assert relative_error(output(load(model), [(adapter, 0.02)]), expected) < 1e-5


def test_the_norms_that_lycoris_trains_are_added(model, adapter):
    save_file(weights := random_weights(TEXT), model)
    deltas = {f"blocks.0.norm3.{leaf}": torch.randn(TEXT.dim) for leaf in ("weight", "bias")}
    save_file({f"lycoris_blocks_0_norm2.{name[15]}_norm": delta for name, delta in deltas.items()}, adapter)
    assert relative_error(output(load(model), [(adapter, 0.5)]), expected_from(merged(weights, (deltas, 0.5)))) < 1e-5


def stack_of_adapters(folder, weights):
    """Two LoKr files, a LoHa and a LoRA, and the weights with all of them merged in."""
    strengths = {"lokr-whole": 0.8, "lokr-w2": -0.4, "loha-2": 0.6, "lora": 0.5}
    tensors, lora_deltas = low_rank(weights)
    save_file(tensors, folder / "lora")
    deltas = [write_adapter(folder / kind, weights, kind) for kind in strengths if kind in KINDS] + [lora_deltas]
    loras = [(folder / kind, strength) for kind, strength in strengths.items()]
    return loras, merged(weights, *zip(deltas, strengths.values(), strict=True))


@pytest.mark.parametrize(
    ("layout", "precision", "limit"),
    [("comfy", "bf16", 0.02), ("kijai", "fp8", 0.05), ("gguf-k", "int8", 0.02), ("mixed", "fp32", 1e-5)],
)
def test_adapters_stack_on_any_weights_wherever_blocks_live(tmp_path, model, monkeypatch, layout, precision, limit):
    loras, weights = stack_of_adapters(tmp_path, WRITERS[layout](model, random_weights()))
    loaded = load(model, precision)
    base, adapted = output(loaded), output(loaded, loras)
    assert relative_error(adapted, expected_from(weights)) < limit
    assert relative_error(base, adapted) > 0.2
    loaded.store.arrange(0, 1, Monitor())
    assert torch.equal(output(loaded, loras), adapted)
    assert torch.equal(output(loaded), base)
    monkeypatch.setattr("shared.streamed_model.moved_by_mmgp", lambda blocks, profile: nullcontext(blocks))
    with loaded.running_under_mmgp(4, loras) as moved:
        assert torch.equal(velocity(moved), adapted)


def layer_with(kind, linears, strength, compute=torch.float32, shape=(192, 256)):
    """A block's linear with an adapter, an input for it, and what the adapter adds to its weight."""
    base = {"q.weight": torch.randn(shape), "q.bias": torch.randn(shape[0])}
    factors, delta, _ = KINDS[kind](base["q.weight"].shape)
    adapter = LoraWeights(factors, {"q.weight": Change({role: role for role in factors})}, strength)
    tensors = convert_block(base, linears, compute, CPU) | overlay(
        [adapter], "", base, Precision(linears, compute), CPU
    )
    x = quantise(torch.randn(9, shape[1]), *encoding_of(base, "q.weight", linears))
    return within(tensors, "q"), x, strength * delta


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linears", [FP8, torch.int8])
def test_an_adapter_too_weak_to_merge_survives_8_bits(kind, linears):
    tensors, x, delta = layer_with(kind, linears, 1e-3)
    plain = {name: tensor for name, tensor in tensors.items() if "." not in name}
    assert relative_error(Linear(tensors)(x, Kernels()) - Linear(plain)(x, Kernels()), x.float() @ delta.T) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_branch_reads_no_value_on_the_host(kind):
    """So a CUDA graph can record it: meta tensors have shapes but no values."""
    tensors, x, _ = layer_with(kind, torch.int8, 1.0, torch.bfloat16)
    (branch,) = Linear({name: tensor.to("meta") for name, tensor in tensors.items()}).branches
    written = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            written.append(operation.__name__)
            return operation(*arguments, **options or {})

    out = torch.empty(9, 192, dtype=torch.bfloat16, device="meta")
    with Recorder():
        branch.add_to_output(x._replace(data=x.data.to("meta"), scale=x.scale.to("meta")), out)
    assert written[-1] in ("addmm_.default", "baddbmm_.default")


@pytest.mark.parametrize("kind", KINDS)
def test_the_header_tells_what_an_adapter_adds_to_a_block(model, adapter, kind):
    save_file(weights := random_weights(TEXT), model)
    write_adapter(adapter, weights, kind)
    with load(model, "bf16", 0, 4).running([(adapter, 1.0)]) as running:
        layout, _ = running.blocks._extras[0]
        tensors = len(layout.views(torch.empty(layout.bytes, dtype=torch.uint8)))
    assert layout.bytes <= inspect_lora(adapter, TEXT).block_bytes <= layout.bytes + 256 * tensors


def test_a_job_plans_for_adapters_and_follows_their_strengths(tiny_wan, tmp_path, model, adapter):
    runner = Runner(Settings(output_dir=str(tmp_path / "outputs"), device="cpu"))
    weights = WRITERS["kijai"](model, random_weights())
    deltas = write_adapter(adapter, weights, "loha-2")
    whole = tmp_path / "whole.safetensors"
    save_file({name.replace(".weight", ".diff"): delta for name, delta in deltas.items()}, whole)
    job = {"prompt": "a cat", "size": "32x32", "frames": 5, "steps": 2, "seed": 1, "format": "png"}
    job["model"] = define(tmp_path / "model.json", tiny_wan, transformer=model)
    tasks = [
        runner.prepare(Job.parse(job | {"loras": [{"path": str(path), "strength": [3, 1]} for path in paths]}))
        for paths in ([], [adapter], [whole])
    ]
    plain, adapted, expected = (read_pngs(runner.run(task, Monitor()).output) for task in tasks)
    assert psnr(adapted, expected) > 60 and psnr(adapted, plain) < 45

    stated, without, needs = inspect_lora(adapter, CONFIG), tasks[0].plan.needs, tasks[1].plan.needs
    assert needs.block_bytes - without.block_bytes == 2 * stated.block_bytes  # a CPU computes in 32 bits
    assert needs.to_denoise(8, 1) - without.to_denoise(8, 1) == 2 * stated.working_bytes > 0


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lokr_w1": (4, 4), "lokr_w2": (1280, 1280)}, "width 5120, but this one has width 128"),
        ({"lokr_w1": (4, 4), "lokr_w2": (64, 16)}, "width 64"),
        ({f"hada_w{n}_{s}": (5120, 4) if s == "a" else (4, 5120) for n in "12" for s in "ab"}, "width 5120"),
        ({"lokr_w1": (4, 4)}, "no fitting partner"),
        ({"lokr_w1": (4, 4), "lokr_w2_a": (32, 2), "lokr_w2_b": (3, 32)}, "no fitting partner"),
        ({"lokr_w1": (4, 4), "lokr_w2": (32, 32), "lokr_w2_b": (3, 32)}, "no fitting partner"),
        ({"hada_w1_a": (128, 4), "hada_w1_b": (4, 128)}, "no fitting partner"),
        ({"hada_w1_a": (128, 4), "hada_w1_b": (4, 128), "hada_w2_a": (1, 4), "hada_w2_b": (4, 128)}, "no fitting"),
        ({"lokr_w1": (4, 4), "lokr_w2": (32, 32), "dora_scale": (128, 1)}, "DoRA"),
        ({"lora_A.weight": (4, 128), "lora_B.weight": (128, 4), "magnitude": (128,)}, "DoRA"),
        ({"lokr_t2": (2, 2, 2, 2)}, "Tucker"),
        ({"oft_blocks": (4, 32, 32)}, "OFT"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(adapter, shapes, message):
    save_file({f"{Q}.{role}": torch.zeros(shape) for role, shape in shapes.items()}, adapter)
    with pytest.raises(UserError, match=f'lora "harbour.safetensors".*{message}'):
        inspect_lora(adapter, TEXT)


def test_one_file_for_both_experts_is_refused_with_the_way_out(adapter):
    save_file({f"diffusion_model.transformer_{n}.{Q}.lokr_w1": torch.zeros(4, 4) for n in (1, 2)}, adapter)
    with pytest.raises(UserError, match="split_multistage_loras"):
        inspect_lora(adapter, TEXT)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "precision"), [("kijai", "fp8"), ("convrot", "int8"), ("gguf-k", "bf16")])
def test_adapters_with_graphs_and_streaming_on_a_card(tmp_path, model, layout, precision):
    config, types = replace(CONFIG, layers=4), Precision(DTYPES[precision], torch.bfloat16)
    loras, weights = stack_of_adapters(tmp_path, WRITERS[layout](model, random_weights(config)))
    loaded, results = LoadedTransformer(model, config, types, torch.device("cuda:0"), block_cache()), []
    for resident, pinned, graphs in [(4, 0, True), (4, 0, False), (1, 1, True), (0, 4, False)]:
        loaded.store.arrange(resident, pinned, Monitor())
        run = Execution(load_kernels(fused=True))
        run = replace(run, graphs=Graphs()) if graphs else run
        with loaded.running(loras) as running:
            results += [velocity(running, run), velocity(running, run)]
    assert all(torch.equal(result, results[0]) for result in results)
    assert relative_error(results[0], expected_from(weights)) < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lokr-whole", "loha-16"])
def test_a_branchs_temporaries_are_within_the_plan_on_a_card(kind):
    shape = 13824, 5120
    tensors, x, _ = layer_with(kind, torch.int8, 1.0, torch.bfloat16, shape)
    (branch,) = Linear({name: tensor.cuda() for name, tensor in tensors.items()}).branches
    x = quantise(torch.randn(8192, shape[1], device="cuda"), *x.encoding)
    out = torch.zeros(8192, shape[0], dtype=torch.bfloat16, device="cuda")
    branch.add_to_output(x, out)  # cuBLAS takes its workspace, which the plan counts elsewhere
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    branch.add_to_output(x, out)
    roles = {role: tuple(factor.shape) for role, factor in KINDS[kind](torch.Size(shape))[0].items()}
    assert torch.cuda.max_memory_allocated() - before <= working_bytes(roles, shape)
