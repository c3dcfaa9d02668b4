"""Sparse attention within the model and within jobs."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.attention.modes import REFUSED, SPARSE, TRAINED
from shared.attention.router import Attention
from shared.attention.sparse.method import load_method
from shared.attention.sparse.sparge import Sparge
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.execution import Execution
from shared.memory.graphs import Eager
from shared.monitor import Monitor
from tests.measures import psnr, read_pngs, relative_error
from tests.sparse import formulas

GRID = 3, 9, 13
FOR_WAN = [mode for mode in SPARSE if mode not in REFUSED]
SIZE = {"size": "208x144", "frames": 9}


def weights_of(folder):
    return {name: x for file in (folder / "transformer").glob("*.safetensors") for name, x in load_file(file).items()}


def with_layer(tiny_wan, folder, layer, width):
    """A copy of the model with one more linear layer in each block."""
    tensors = weights_of(tiny_wan)
    shutil.copytree(tiny_wan, folder, ignore=shutil.ignore_patterns("*.index.json"))
    generator = torch.Generator().manual_seed(0)
    for block in range(4):
        tensors[f"blocks.{block}.{layer}.weight"] = torch.randn(width, width, generator=generator) / 4
        tensors[f"blocks.{block}.{layer}.bias"] = torch.randn(width, generator=generator)
    for file in (folder / "transformer").glob("*.safetensors"):
        file.unlink()
    save_file(tensors, folder / "transformer" / "diffusion_pytorch_model.safetensors")
    return folder


@pytest.fixture(scope="session")
def gated(tiny_wan, tmp_path_factory):
    """A folder like FastWan's."""
    return with_layer(tiny_wan, tmp_path_factory.mktemp("gated") / "model", "to_gate_compress", 128)


@pytest.fixture(scope="session")
def with_proj_l(tiny_wan, tmp_path_factory):
    return with_layer(tiny_wan, tmp_path_factory.mktemp("sla") / "model", "attn1.attn_op.local_attn.proj_l", 64)


@pytest.fixture
def sparse_job(job_for, gated, with_proj_l):
    def sparse_job(mode, **options):
        job = job_for("t2v", attention=mode, **SIZE | options)
        trained = {"vsa": gated, "sla": with_proj_l}.get(mode)
        return job.model_copy(update={"model": str(trained)}) if trained else job

    return sparse_job


def predict(model, run):
    """With a timestep for each frame, and control if the model takes it."""
    torch.manual_seed(0)
    latents, text, control = torch.randn(1, 16, 3, 18, 26), torch.randn(2, 5, 32), torch.randn(1, 96, 3, 18, 26)
    time = model.embed_time(torch.tensor([[0.0, 500, 900]]))
    return model.predict(
        latents, time, model.embed_text(text), run, None, control if model.config.vace_layers else None
    )


def method(mode, **options):
    return load_method(Sparsity(mode, **options), GRID, torch.device("cpu"))


@pytest.mark.parametrize("mode", FOR_WAN)
def test_a_methods_order_of_tokens_changes_nothing_else(variant, mode):
    model, sparse = WanTransformer.from_state_dict(weights_of(variant("vace")), heads=2), method(mode)
    real = slice(None) if sparse.real is None else sparse.real
    sparse.prepare = lambda k, v: Execution().attention.prepare(k[:, real], v[:, real])
    assert relative_error(predict(model, Execution(sparse=sparse, chunk=128)), predict(model, Execution())) < 1e-5


def test_a_gated_block_adds_the_coarse_branch(gated, spy):
    tensors = weights_of(gated)
    model, vsa, seen = WanTransformer.from_state_dict(tensors, heads=2), method("vsa"), {}
    layer, prepare = model.blocks[0].self_attn, vsa.prepare
    into_q, into_o = spy(layer.q, "forward"), spy(layer.o, "forward")

    def watched(k, v):
        def attend(q, offset, gate):
            seen.setdefault("qkv", [x[0, vsa.places].transpose(0, 1).double() for x in (q, k, v)])
            return prepare(k, v)(q, offset, gate)

        return attend

    vsa.prepare = watched
    predict(model, Execution(sparse=vsa))
    gate = into_q[0][0].data @ tensors["blocks.0.to_gate_compress.weight"].T + tensors["blocks.0.to_gate_compress.bias"]
    gate, out = (x[vsa.places].view(-1, 2, 64).transpose(0, 1) for x in (gate, into_o[0][0].data))
    assert relative_error(out, formulas.vsa(*seen["qkv"], GRID, 0.2, gate)[0]) < 0.03


def test_the_public_call_runs_a_gated_checkpoint_with_vsa(gated):
    model = WanTransformer.from_state_dict(weights_of(gated), heads=2)
    latents, timestep, text = torch.randn(1, 16, 3, 18, 26), torch.tensor([500.0]), torch.randn(1, 5, 32)
    run = Execution(sparse=method("vsa"))
    expected = model.predict(latents, model.embed_time(timestep[None]), model.embed_text(text), run)
    assert model(latents, timestep, text).equal(expected)


def test_a_slot_is_recorded_apart_for_dense_and_sparse_layers(tiny_wan):
    class Recorder(Eager):
        def run(self, block, lane, call):
            assert recorded.setdefault(block, call.args[1].sparse) is call.args[1].sparse
            kinds.append(call.args[1].sparse is not None)

    model, recorded, kinds = WanTransformer.from_state_dict(weights_of(tiny_wan), heads=2), {}, []
    model.blocks = torch.nn.ModuleList([model.blocks[0]] * 4)
    predict(model, Execution(graphs=Recorder(), together=True, sparse=method("sol", dense_layers=1)))
    assert (kinds, len(recorded)) == ([False] + [True] * 6, 2)  # both passes share the first


def test_warm_up_steps_and_layers_are_dense_and_the_result_says_what_ran(runner, sparse_job, spy):
    dense, sparse = spy(Attention, "prepare"), spy(Sparge, "prepare")
    result = runner.generate(sparse_job("sparge", dense_steps=1, dense_layers=3, density=0.34))
    assert (len(dense), len(sparse)) == (2 * (4 + 3 * 3), 2 * 3)
    assert (result.attention, result.density) == ("sparge+sdpa", pytest.approx(1 / 3))
    plain = runner.generate(sparse_job("auto"))
    assert (plain.attention, plain.density, plain.skipped_steps) == ("sdpa", None, [])


def test_a_restyle_warms_up_from_its_own_first_step(runner, sparse_job, spy, saved, clip):
    sparse = spy(Sparge, "prepare")
    runner.generate(sparse_job("sparge", video=saved(clip), strength=0.5, dense_steps=1, dense_layers=3))
    assert len(sparse) == 2  # both passes of the last block, in the second of two steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", FOR_WAN)
@pytest.mark.slow
def test_streamed_and_recorded_equal_eager(sparse_job, tmp_path, monkeypatch, mode, device):
    monkeypatch.setattr("reelwright.runner.measure_missing", lambda *given: None)  # a trial takes many seconds
    job, results = sparse_job(mode, steps=3), []
    for graphs in ("off", "on"):
        runner = Runner(Settings(device=device, graphs=graphs, output_dir=str(tmp_path)))
        task = runner.prepare(job)
        memory = replace(task.plan.memory, chunk=256)
        if graphs == "on":
            memory = replace(memory, resident=0, pinned=4, together=True)
        results.append(runner.run(replace(task, plan=replace(task.plan, memory=memory)), Monitor()))
    assert psnr(*(read_pngs(result.output) for result in results)) > 60
    assert results[0].density == results[1].density > 0


@pytest.mark.parametrize("mode", FOR_WAN)
def test_frames_of_960_tokens_are_no_whole_blocks_and_run(mode):
    """384 x 640 at 81 frames."""
    grid = 21, 24, 40
    sparse = load_method(Sparsity(mode), grid, torch.device("cpu"))
    q, k = torch.randn(2, 1, 20160 if sparse.order is None else len(sparse.order), 1, 64)
    attend, last = sparse.prepare(k, torch.ones_like(k)), (q.shape[1] - 1) // 128 * 128
    for start in (0, 896, last):
        out = attend(q[:, start : start + 128], start)
        assert out.shape[1] == min(128, q.shape[1] - start) and out.allclose(torch.ones(()))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["radial", "vsa"])
def test_so_does_a_whole_job_at_that_size(runner, sparse_job, mode):
    options = {"size": "384x640", "frames": 21, "steps": 1, "guidance": 1}
    result = runner.generate(sparse_job(mode, **options))
    assert read_pngs(result.output).shape == (21, 640, 384, 3) and 0 < result.density < 1


@pytest.mark.parametrize("mode", TRAINED)
def test_a_checkpoint_gets_the_mode_that_it_was_trained_with_at_any_quality(runner, sparse_job, mode):
    job = sparse_job(mode, steps=1, quality="exact").model_copy(update={"attention": "auto"})
    result = runner.generate(job)
    assert (result.attention, result.job.attention) == (mode, mode)
    assert np.ptp(read_pngs(result.output)) > 0


@pytest.mark.parametrize(
    ("mode", "changes", "message"),
    [
        ("sol", {"attention": "vsa"}, "has no to_gate_compress"),
        ("vsa", {"attention": "sdpa"}, 'trained with attention "vsa"'),
        ("vsa", {"attention": "sol"}, 'trained with attention "vsa"'),
        ("vsa", {"dense_steps": 1}, "Leave out dense_steps"),
        ("sol", {"attention": "sla"}, "has no proj_l"),
        ("vsa", {"attention": "sla"}, "vsa"),
        ("sla", {"attention": "sdpa"}, 'trained with attention "sla"'),
        ("sla", {"dense_layers": 1}, "Leave out dense_steps and dense_layers"),
        ("sla", {"sampler": "rcm", "steps": 5}, "4 steps at most"),
        ("sol", {"dense_steps": 4}, "none of the 4 steps"),
        ("sol", {"dense_layers": 4}, "none of the 4 layers"),
        ("sol", {"density": 0}, "density"),
        *(("sol", {"attention": mode.upper()}, reason) for mode, reason in REFUSED.items()),
    ],
)
def test_refusals_come_before_loading(runner, sparse_job, mode, changes, message):
    with pytest.raises(UserError, match=message):
        runner.prepare(Job.parse(sparse_job(mode).given() | changes))


def test_options_with_nothing_to_act_on_say_so(runner, sparse_job):
    notices = runner.prepare(sparse_job("radial", density=0.5, cache_threshold=0.1)).notices
    assert {notice.split()[0] for notice in notices if "has no effect" in notice} == {"density", "cache_threshold"}
