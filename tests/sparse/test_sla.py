"""The linear branch of sla, and the checkpoints that have it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import trained_sparsity
from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.lora import inspect_lora
from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from reelwright.plan.schedule import levels_of, phases_of
from reelwright.resolve.options import resolve
from shared.attention.modes import cannot_run
from shared.attention.sparse import sla
from shared.attention.sparse.method import load_method
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.execution import Execution
from shared.memory.disk_cache import DiskCache
from shared.weights.precision import Precision
from tests.measures import relative_error
from tests.sparse import formulas
from tests.sparse.turbodiffusion import random_state, stored_shapes
from tools.hollow import write_hollow

CPU = torch.device("cpu")
TINY = TransformerConfig(128, 96, 2, layers=2, text_dim=32, sla_width=64)
PROJ_L = "blocks.0.self_attn.attn_op.local_attn.proj_l"
I2V = "wan2.2-turbowan-i2v-a14b"
PUBLISHED = {
    "wan2.1-turbowan-1.3b": {"transformer": "TurboWan2.1-T2V-1.3B-480P"},
    "wan2.1-turbowan-14b-480p": {"transformer": "TurboWan2.1-T2V-14B-480P"},
    "wan2.1-turbowan-14b-720p": {"transformer": "TurboWan2.1-T2V-14B-720P"},
    I2V: {"transformer": "TurboWan2.2-I2V-A14B-high-720P", "transformer_low": "TurboWan2.2-I2V-A14B-low-720P"},
}


def linear_branch(q, k, v, projection, chunk):
    """The branch alone: the sparse blocks' kernel is made to give zeros."""
    method = load_method(Sparsity("sla"), (1, 1, q.shape[1]), q.device)
    method.attend_chosen = lambda q, keys, chosen: q.new_zeros(q.shape)
    attend = method.prepare(k, v)
    return torch.cat([attend(q[:, at : at + chunk], at, projection) for at in range(0, q.shape[1], chunk)], 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("spread", [1, 4])
def test_the_linear_branch_follows_its_formula_in_pieces_and_chunks(monkeypatch, device, dtype, limit, spread):
    monkeypatch.setattr(sla, "LINEAR_PIECE", 100)
    q, k, v = torch.randn(3, 2, 333, 2, 64)
    q, k, v = (x.to(device, dtype) for x in (spread * q, spread * (k + torch.randn(64)), v + k))
    projection = sla.Projection(torch.randn(64, 64, device=device) / 8, torch.randn(64, device=device) / 8)
    expected = formulas.sla_linear(*(x.transpose(1, 2).double() for x in (q, k, v)), *(x.double() for x in projection))
    assert relative_error(linear_branch(q, k, v, projection, 256).transpose(1, 2), expected) < limit


def test_a_query_in_channels_that_no_key_has_gets_the_bias_alone():
    q, k, v = torch.randn(3, 1, 70, 1, 64)
    q[..., 0], k[..., 0] = 200, -200
    projection = sla.Projection(torch.randn(64, 64), torch.randn(64))
    assert linear_branch(q, k, v, projection, 128).allclose(projection.bias)


def test_sums_over_many_keys_do_not_overflow_fp16():
    k, v = torch.zeros(1, 256, 1, 64).half(), torch.full((1, 256, 1, 64), 1000.0).half()
    k[..., 0] = 20
    assert linear_branch(k, k, v, sla.Projection(torch.eye(64), torch.zeros(64)), 256).allclose(v, rtol=2e-3)


def test_a_block_adds_the_branch_through_its_own_projection(spy):
    tensors, seen = {name: x.float() for name, x in random_state(TINY).items()}, []
    tensors[f"{PROJ_L}.weight"] *= 8
    model, method = WanTransformer.from_state_dict(tensors), load_method(Sparsity("sla", 0.1), (3, 9, 13), CPU)
    call = torch.randn(1, 16, 3, 18, 26), torch.tensor([500.0]), torch.randn(1, 5, 32)
    public = model(*call)
    prepare, into_o = method.prepare, spy(model.blocks[0].self_attn.o, "forward")

    def watched(k, v):
        def attend(q, offset, projection):
            seen.append([x[0].transpose(0, 1).double() for x in (q, k, v)])
            return prepare(k, v)(q, offset, projection)

        return attend

    method.prepare = watched
    ours = model.predict(call[0], model.embed_time(call[1][None]), model.embed_text(call[2]), Execution(sparse=method))
    assert public.equal(ours)
    sparse = formulas.sla(*seen[0], None, 0.1)[0]
    linear = formulas.sla_linear(*seen[0], *(tensors[f"{PROJ_L}.{leaf}"].double() for leaf in ("weight", "bias")))
    out = into_o[0][0].data.view(-1, 2, 64).transpose(0, 1)
    assert relative_error(out, sparse + linear) < 0.03 < 0.3 < relative_error(out, sparse)


def loaded(path, linears):
    config = TransformerConfig.from_path(path)
    assert config == TINY
    opened = LoadedTransformer(path, config, Precision(linears, torch.float32), CPU, DiskCache(path.parent, 1, 0))
    return opened.with_blocks([opened.block(0, CPU)])


@pytest.mark.parametrize("prefix", ["", "net.", "model.diffusion_model."])
@pytest.mark.parametrize("linears", [torch.float32, torch.int8, torch.float8_e4m3fn])
def test_a_pickle_loads_with_its_flat_patch_embedding_and_an_unrounded_projection(tmp_path, prefix, linears):
    tensors = random_state(TINY)
    torch.save({prefix + name: x for name, x in tensors.items()}, tmp_path / "a.pth")
    model = loaded(tmp_path / "a.pth", linears)
    assert model.blocks[0].self_attn.proj_l.weight.flatten(1).equal(tensors[f"{PROJ_L}.weight"].float())
    assert model.patch_embedding.weight.flatten(1).equal(tensors["patch_embedding.weight"].float())


def test_a_conversion_to_scaled_fp8_keeps_the_scales_of_the_reshaped_layers(tmp_path):
    tensors = random_state(TINY)
    for module in (PROJ_L, "patch_embedding"):
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"].to(torch.float8_e4m3fn)
        tensors[f"{module}.scale_weight"] = torch.tensor(3.0)
    save_file(tensors, tmp_path / "a.safetensors")
    model = loaded(tmp_path / "a.safetensors", torch.float32)
    assert model.blocks[0].self_attn.proj_l.weight.flatten(1).equal(3 * tensors[f"{PROJ_L}.weight"].float())
    assert model.patch_embedding.weight.flatten(1).equal(3 * tensors["patch_embedding.weight"].float())


def test_turbodiffusions_own_quantised_file_is_refused_with_the_way_out(tmp_path):
    tensors = random_state(TINY)
    tensors["blocks.0.self_attn.q.int8_weight"] = tensors.pop("blocks.0.self_attn.q.weight").to(torch.int8)
    torch.save(tensors | {"blocks.0.self_attn.q.scale": torch.ones(1, 1)}, tmp_path / "a-quant.pth")
    with pytest.raises(UserError, match=r'TurboDiffusion\'s own 8-bit weights.*without "-quant"'):
        find_model(str(tmp_path / "a-quant.pth"))


@pytest.mark.parametrize("block", [0, 1])
def test_a_checkpoint_that_lacks_one_projection_is_refused(block):
    shapes = {name: shape for name, shape in stored_shapes(TINY).items() if f"{block}.self_attn.attn_op" not in name}
    with pytest.raises(UserError, match="proj_l"):
        TransformerConfig.from_shapes(shapes)


def test_a_lora_says_that_it_leaves_the_projection_out(tmp_path):
    widths = {"blocks.0.self_attn.q": 128, PROJ_L: 64}
    shapes = {f"{module}.lora_A.weight": (4, width) for module, width in widths.items()}
    shapes |= {f"{module}.lora_B.weight": (width, 4) for module, width in widths.items()}
    assert "proj_l" in inspect_lora(write_hollow(tmp_path / "a.safetensors", shapes), TINY).notices[0]


@pytest.mark.parametrize("id", PUBLISHED)
def test_published_files_are_recognised_in_a_model_folder_and_by_their_path(tmp_path, id):
    official = find_model(id)
    shapes = stored_shapes(official.spec.config)
    files = {part: write_hollow(tmp_path / f"m/{name}.safetensors", shapes) for part, name in PUBLISHED[id].items()}
    settings = Settings(model_folders=str(tmp_path / "m"))
    for model in (find_model(id, settings), *(find_model(str(file)) for file in files.values())):
        assert model.locations == official.locations | files
        assert model.definition.defaults == official.definition.defaults
        assert (model.spec.traits.trained_attention, model.definition.caches) == ("sla", None)
    for stock in ("wan2.1-t2v-1.3b", "wan2.1-t2v-14b", "wan2.2-i2v-a14b"):
        assert find_model(stock, settings).locations == find_model(stock).locations
    for file in files.values():
        file.unlink()


def test_a_stock_expert_is_no_partner_for_a_trained_one(tmp_path):
    config = find_model(I2V).spec.config
    high = write_hollow(tmp_path / "a_high_noise.safetensors", stored_shapes(config))
    low = write_hollow(tmp_path / "b.safetensors", replace(config, sla_width=None).shapes())
    for partner in (str(low), "wan2.2-i2v-a14b"):
        with pytest.raises(UserError, match="shapes"):
            find_model(str(high), Settings(), partner)
    high.unlink()
    low.unlink()


@pytest.mark.parametrize(
    ("preset", "timesteps", "experts"),
    [
        ("turbowan-i2v", (996, 932, 852, 608), [0, 0, 1, 1]),
        ("turbowan-t2v", (988, 932, 852, 608), [0, 0, 0, 0]),
        ("turbowan-t2v-1.3b", (988, 932, 852, 608), [0, 0, 0, 0]),
    ],
)
def test_a_preset_runs_turbodiffusions_steps(preset, timesteps, experts):
    image = str(Path(__file__).parents[2] / "defaults/bench/first.png") if "i2v" in preset else None
    job, model, _ = resolve(Job(prompt="a", preset=preset, image=image), Settings(), "cpu", find_model)
    assert (job.attention, model.spec.sparse_defaults("sla").density) == ("sla", 0.1)
    assert levels_of(job).timesteps == timesteps
    assert [phase.expert for phase in phases_of(job) for step in phase.steps if step.passes == 1] == experts


def test_where_sla_cannot_run_the_way_out_is_another_model():
    assert cannot_run("sla", "the card is too old").endswith("or choose a model that was not trained with it.")


def test_the_benchmark_runs_both_passes_at_its_toy_size(capsys):
    trained_sparsity.main(["toy"])
    dense, sparse = map(json.loads, capsys.readouterr().out.splitlines())
    assert sparse["density"] == 0.1
    assert sparse["speedup"] == pytest.approx(dense["seconds"] / sparse["seconds"], rel=0.01)
