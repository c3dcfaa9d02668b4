"""VDN: our chunked block beside the plain formulas, its files, and whole jobs."""

import json
from dataclasses import replace
from itertools import product
from math import prod

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from models.footprint import WindowSize
from models.h3.attention import SparseLayer
from models.h3.block import modulated
from models.h3.config import EPSILON, TransformerConfig
from models.h3.footprint import PROMPT_ROWS, WORKSPACE
from models.h3.lengths import audio_latents, grid_of
from models.h3.loading import LoadedTransformer
from models.h3.sequence import Layout
from models.h3.transformer import Sparse
from models.h3.transformer_files import read_config, read_time_path
from models.h3.vdn import VdnWindows
from models.h3.vdn_files import check_branch, joined_shapes, stored_shapes
from models.h3.vdn_linear import _solve
from reelwright import Job
from reelwright.job.settings import CardSettings
from reelwright.render.disk_caches import block_cache
from reelwright.resolve.extension import with_source_record
from reelwright.runner import Runner
from shared.attention.sparse.method import Method
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.execution import Execution, chunks_of
from shared.kernels.int8_attention.scheme import BLOCK, RTX
from shared.kernels.plain import Encoding, Kernels
from shared.trial.sparse import try_sparse
from shared.weights.precision import Precision
from tests.h3.jobs import job_of, photo, runner_in
from tests.h3.test_h3_transformer import footprint_of, meta_block, peak_of_a_pass
from tests.measures import psnr, read_pngs, relative_error
from tests.memory.test_block_footprint import path  # noqa: F401 (a fixture)
from tests.memory.test_footprint import no_collector  # noqa: F401 (a fixture)
from tools.random_vdn import write_adapter, write_branch

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def files(tiny_h3, tmp_path_factory):
    folder, transformer = tmp_path_factory.mktemp("vdn"), tiny_h3 / "transformer"
    config = read_config(transformer)
    torch.manual_seed(0)
    return {
        "vdn_branch": write_branch(folder / "branch.safetensors", config),
        "vdn_lora": write_adapter(folder / "default.safetensors", "default", config),
        "vdn_turbo": write_adapter(folder / "turbo.safetensors", "turbo", config, read_time_path(transformer)),
    }


@pytest.fixture
def exact_softmax(monkeypatch):
    """Takes the 8-bit rounding out of the sparse kernel, and keeps its choice of blocks."""

    def attend_chosen(method, q, keys, chosen):
        real = (torch.arange(BLOCK) < method.sizes[:, None]).flatten()
        mask = (chosen.repeat_interleave(BLOCK, 1) & real).repeat_interleave(BLOCK, 0)[: q.shape[1]]
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, *keys)), mask).transpose(1, 2)

    monkeypatch.setattr(Method, "quantised", lambda method, k, v: [(k, v)])
    monkeypatch.setattr(Method, "attend_chosen", attend_chosen)


def formula(x, attention, branch, layout):
    """The layer's output for its normed input, in fp64, a frame and a head at a time."""
    x, (count, height, width) = x.double(), layout.grid
    q, k, v = (
        (x @ linear.weight.double().T).view(len(x), 2, 128) for linear in (attention.q, attention.k, attention.v)
    )
    frame = torch.full((len(x),), -1)
    frame[layout.video_rows] = torch.arange(count).repeat_interleave(height * width)

    def turned(y, norm):
        y = Kernels().head_rms_rope(y.flatten(1).float(), norm.weight, layout.rope(), EPSILON)
        return y.view(q.shape).double()

    is_global = (frame <= 0) | (frame == count - 1)
    sees = ((frame[:, None] // 5 - frame // 5).abs() <= 1) | is_global | is_global[:, None]
    logits = torch.einsum("qhd,khd->hqk", turned(q, attention.norm_q), turned(k, attention.norm_k)) / 128**0.5
    attended = torch.einsum("hqk,khd->qhd", logits.masked_fill(~sees, -torch.inf).softmax(2), v)
    gate = (x @ branch["softmax_gate.up.weight"].T + branch["softmax_gate.up.bias"]).sigmoid()
    out = (attended * gate[..., None]).flatten(1) @ attention.o.weight.double().T
    if count <= 10:
        return out

    w = {name.removeprefix("linear_attention.").removesuffix(".weight"): tensor for name, tensor in branch.items()}

    def convolved(y, name):
        kernel = w[f"short_conv.{name}_tm"][..., None, None] * w[f"short_conv.{name}_sp"][:, :, None]
        volume = y[~is_global].view(count - 2, height, width, 256).permute(3, 0, 1, 2)
        y = y.clone()
        y[~is_global] = F.conv3d(volume, kernel, padding=2, groups=256).flatten(1).T.unflatten(1, (2, 128))
        return F.silu(y)

    q, k, v = F.normalize(F.silu(q), dim=2), F.normalize(convolved(k, "k"), dim=2), convolved(v, "v")
    beta = (x @ w["beta_proj"].T).sigmoid()
    means = torch.stack([x[frame == f].mean(0) for f in range(count)])
    steps = F.softplus(means @ w["alpha.down"].T @ w["alpha.up"].T + w["alpha.dt_bias"]).view(count, 2, 128)
    alpha = (-w["alpha.A_log"].exp()[:, None] * steps).exp()

    def written(state, rows, h):
        weighted = beta[rows, h, None] * k[rows, h]
        return (state + v[rows, h].T @ weighted) @ (torch.eye(128) + k[rows, h].T @ weighted).inverse()

    answers = torch.zeros_like(q)
    for h, chunk in product(range(2), range((count + 4) // 5)):
        low, high = max(5 * chunk - 5, 1), min(5 * chunk + 9, count - 2)
        before = after = written(0, slice(layout.text), h) / 2
        for f in range(1, low):
            before = written(before * alpha[f, h], frame == f, h)
        for f in range(count - 2, high, -1):
            after = written(after * alpha[f, h], frame == f, h)
        for f in range(max(5 * chunk, 1), min(5 * chunk + 5, count - 1)):
            state = before * alpha[low : f + 1, h].prod(0) + after * alpha[f : high + 1, h].prod(0)
            answers[frame == f, h] = q[frame == f, h] @ state.T
    gate = (x @ w["output_gate.down"].T @ w["output_gate.up"].T + w["output_gate.up.bias"]).sigmoid()
    return out + (F.rms_norm(answers, (128,), w["norm"], 1e-6).flatten(1) * gate) @ w["to_out_linear"].T


def errors(tiny_h3, files, layout, chunk, linears=torch.float32, compute=torch.float32):
    """The error of the second block's attention layer, for the rows before the video and for each frame."""

    def attention_in(precision):
        path = tiny_h3 / "transformer"  # noqa: F811
        loaded = LoadedTransformer(path, read_config(path), precision, CPU, block_cache(), branch=files["vdn_branch"])
        return loaded.block(1, CPU).attn

    attention = attention_in(Precision(linears, compute))
    run, stream = Execution(chunk=chunk), torch.randn(len(layout), 48) + torch.randn(48)
    norm = modulated(torch.ones(48), *0.1 * torch.randn(2, 1, 48), attention.q.takes)
    chunks = chunks_of(stream, None, run)
    windows = SparseLayer(VdnWindows(Sparsity("vdn"), layout, CPU), 1)
    layer = attention.prepare(chunks, norm, layout.rope(), run, windows)
    ours = torch.cat([layer(x.norm(norm), x.rows) for x in chunks])

    x = chunks_of(stream, None, Execution())[0].norm(norm._replace(encoding=Encoding(torch.float32))).data
    prefix = "transformer_blocks.1.attn."
    branch = {name.removeprefix(prefix): tensor.double() for name, tensor in load_file(files["vdn_branch"]).items()}
    expected = formula(x, attention_in(Precision(torch.float32, torch.float32)), branch, layout)
    sizes = [layout.video_rows.start, *[layout.frame_rows] * layout.grid[0]]
    return [relative_error(*pair) for pair in zip(ours.split(sizes), expected.split(sizes), strict=True)]


@pytest.mark.usefixtures("exact_softmax")
@pytest.mark.parametrize(("frames", "chunk"), [(22, 128), (12, None), (7, 64)])
def test_the_layer_follows_the_formulas_in_any_chunks(tiny_h3, files, frames, chunk):
    layout = Layout(text=11, keyframes=(0,), audio_length=9, grid=(frames, 3, 7))
    assert max(errors(tiny_h3, files, layout, chunk)) < 1e-4


def test_the_8_bit_path_stays_near_the_formulas(tiny_h3, files):
    layout = Layout(text=11, keyframes=(), audio_length=9, grid=(17, 3, 7))
    assert max(errors(tiny_h3, files, layout, 256, torch.int8, torch.bfloat16)) < 0.05


def test_keys_that_are_much_alike_are_still_solved_in_bf16():
    k = F.normalize(torch.randn(128) + 0.01 * torch.randn(1, 2, 1008, 128), dim=-1).bfloat16()
    expected = (torch.eye(128) + k.double().mT @ k.double()).inverse()
    assert relative_error(_solve(k, k).transition, expected) < 1e-3


def test_the_trial_of_the_mode_passes():
    assert try_sparse("vdn", CPU, torch.float32).error < 0.05


def test_the_shapes_add_up_to_the_published_file():
    shapes = stored_shapes(TransformerConfig())
    assert len(shapes) == 800
    assert 0 < 4_279_428_112 - 2 * sum(map(prod, shapes.values())) < 200 * len(shapes)  # the rest is its header


def test_a_branch_of_other_settings_is_refused(tiny_h3, files, tmp_path):
    tensors = {name: tensor for name, tensor in load_file(files["vdn_branch"]).items() if "short_conv" not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"not VDN's linear branch.*short_conv"):
        check_branch(tmp_path / "model.safetensors", read_config(tiny_h3 / "transformer"))


@pytest.fixture
def card():
    return Runner(CardSettings(card="rtx4070", system="linux", accept_licences="minimax-h3"))


def test_only_a_vdn_job_downloads_its_files(card):
    def repos(**options):
        return [source.repo for source in card.prepare(Job(prompt="a cat", **options)).model.missing_sources()]

    assert repos(preset="h3-vdn").count("OpenVDN/vdn-minimax-h3") == 3
    assert "OpenVDN/vdn-minimax-h3" not in repos(model="minimax-h3-full")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "minimax-h3"}, "as it is pruned"),
        ({"steps": 49}, "Use --steps 8"),
        ({"dense_steps": 1}, "Leave out dense_steps"),
        ({"density": 0.5}, "Leave out .*density"),
        ({"model": "wan2.1-t2v-1.3b"}, "is not offered for wan2.1"),
    ],
)
def test_a_job_that_the_weights_were_not_trained_for_is_refused_before_any_download(card, options, words):
    with pytest.raises(UserError, match=words):
        card.prepare(Job(prompt="a cat", preset="h3-vdn", **options))


def test_a_second_few_step_lora_gets_a_notice(card):
    job = Job(prompt="a cat", preset=["h3-turbo-8", "h3-vdn"])
    assert any("would distil the model again" in notice for notice in card.prepare(job).notices)
    assert not any("distil" in notice for notice in card.prepare(Job(prompt="a cat", preset="h3-veda")).notices)


@pytest.mark.parametrize(("recorded", "kept"), [("vdn", "vdn"), ("veda", "veda"), ("sage", None)])
def test_a_clip_is_extended_with_the_attention_that_its_steps_need(monkeypatch, tmp_path, recorded, kept):
    record = {"job": {"prompt": "a cat", "model": "minimax-h3-full", "steps": 8, "attention": recorded}}
    monkeypatch.setattr("reelwright.resolve.extension.read_record", lambda source: record)
    job, _ = with_source_record(Job(continue_from=photo(tmp_path / "clip.png", (64, 32)), keep_source=True))
    assert (job.steps, job.attention) == (8, kept)


@pytest.mark.slow
def test_a_job_runs_the_branch_and_both_loras_and_the_next_job_none_of_them(tiny_h3, files, tmp_path):
    def definition(name, **changes):
        sources = {part: str(file) for part, file in (files | changes).items()}
        (tmp_path / name).write_text(json.dumps({"base": "minimax-h3", "folder": str(tiny_h3), "sources": sources}))
        return tmp_path / name

    def frames(model, attention):
        result = runner.generate(job_of(model, attention=attention, steps=8, frames=56, format="png"))
        assert attention in result.attention
        return read_pngs(result.output)

    runner, model = runner_in(tmp_path), definition("tiny.json")
    dense, hybrid = frames(model, "sdpa"), frames(model, "vdn")
    assert (frames(model, "sdpa") == dense).all()
    for part, file in files.items():
        halved = {name: tensor / 2 for name, tensor in load_file(file).items()}
        save_file(halved, tmp_path / f"{part}.safetensors")
        other = definition(f"{part}.json", **{part: tmp_path / f"{part}.safetensors"})
        assert psnr(frames(other, "vdn"), hybrid) < 60, part


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("path", ["fused int8"], indirect=True)
@pytest.mark.parametrize(
    ("frames", "chunks"),
    [(124, 4), pytest.param(124, 1, marks=pytest.mark.slow), pytest.param(345, 12, marks=pytest.mark.slow)],
)
def test_a_pass_stays_just_below_its_footprint_and_reads_no_value_on_the_host(path, monkeypatch, frames, chunks):  # noqa: F811
    from shared.kernels.int8_attention import launch

    monkeypatch.setattr("shared.attention.sparse.method.kernels_for", lambda device: (launch, RTX))
    linears, kernels, attention = path
    config, window = replace(TransformerConfig(), layers=1), WindowSize(frames, 768, 1344)
    footprint = replace(footprint_of(config, window, *path), sparse="vdn")
    chunk = -(-footprint.tokens // chunks)
    layout = Layout(PROMPT_ROWS, (), audio_latents(frames), grid_of(*window[:3]))
    sparse = Sparse(VdnWindows(Sparsity("vdn"), layout, torch.device("meta")))
    block = meta_block(config.block_shapes() | joined_shapes(config), linears)
    peak = peak_of_a_pass(config, block, window, Execution(kernels, attention, chunk=chunk), sparse)
    assert peak < footprint.to_denoise(chunk, 1) - WORKSPACE < 1.5 * peak
