"""H3 on an NVIDIA card."""

import pytest
import torch

from models.h3.attention import SparseLayer
from models.h3.bench import PROMPT_ROWS, H3Bench
from models.h3.block import Pass
from models.h3.config import TransformerConfig
from models.h3.lengths import audio_latents
from models.h3.loading import LoadedTransformer
from models.h3.sequence import Layout
from models.h3.transformer_files import read_config
from models.h3.vdn import VdnWindows
from reelwright.render.disk_caches import block_cache
from shared.attention.router import Attention
from shared.attention.sparse.sparsity import Sparsity
from shared.execution import Execution
from shared.kernels.plain import FP8
from shared.kernels.select import load_kernels
from shared.memory.plan import GIB
from shared.weights.precision import Precision
from tests.h3.jobs import job_of, photo, runner_in
from tests.measures import psnr, read_pngs, relative_error
from tools.random_vdn import write_branch

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def update(state, linears, run):
    """What a block of the real size adds to a copy of the state."""
    bench = H3Bench(TransformerConfig())
    after = bench.copy(state)
    bench.random_block(Precision(linears, torch.bfloat16), CUDA)(after, run)
    return after.x.sub_(state.x)


def fast(chunk=None):
    return Execution(load_kernels(fused=True), Attention("int8"), chunk=chunk)


@pytest.mark.parametrize("linears", [torch.int8, FP8])
def test_a_fast_block_is_near_the_exact_one_beside_rows_of_millions(linears):
    state = H3Bench(TransformerConfig()).random_state((7, 15, 27), torch.bfloat16, CUDA)
    state.x[:100] *= 3e4
    state.x[100:110, 7] = 4e6
    ours, expected = update(state, linears, fast(1024)), update(state, torch.bfloat16, Execution())
    for group in state.groups.unique():
        rows = state.groups == group
        assert relative_error(ours[rows], expected[rows]) < 0.17  # the accuracy check's limit


@pytest.mark.parametrize("linears", [torch.int8, FP8])
def test_offsets_past_2_to_the_31_give_what_small_chunks_do(linears):
    if torch.cuda.mem_get_info()[0] < 48 * GIB:
        pytest.skip("needs 48 GiB of VRAM")
    state = H3Bench(TransformerConfig()).random_state((152, 24, 42), torch.bfloat16, CUDA)
    assert len(state.x) * TransformerConfig.ffn_dim > 2**31
    whole, chunked = (update(state, linears, fast(chunk))[-2048:].clone() for chunk in (None, 8192))
    assert relative_error(whole, chunked) < 0.02


def test_vdn_on_the_card_follows_its_twin(tiny_h3, tmp_path):
    path = tiny_h3 / "transformer"
    config = read_config(path)
    branch = write_branch(tmp_path / "branch.safetensors", config)
    layout = Layout(PROMPT_ROWS, (), audio_latents(73), (22, 6, 7))
    start = H3Bench(config).random_state(layout.grid, torch.bfloat16, torch.device("cpu"))

    def added(device, run):
        precision = Precision(torch.bfloat16, torch.bfloat16)
        block = LoadedTransformer(path, config, precision, device, block_cache(), branch=branch).block(0, device)
        state = Pass(*(tensor.to(device, copy=True) for tensor in start))
        block(state, run, SparseLayer(VdnWindows(Sparsity("vdn"), layout, device), 0))
        return state.x.cpu() - start.x

    assert relative_error(added(CUDA, fast(512)), added(torch.device("cpu"), Execution())) < 0.03


def test_a_job_in_graphs_gives_the_frames_of_the_cpu(tiny_h3, tmp_path):
    options = {"size": "288x64", "steps": 3, "format": "png", "image": photo(tmp_path / "cat.png", (288, 64))}
    expected = runner_in(tmp_path).generate(job_of(tiny_h3, **options))
    runner = runner_in(tmp_path, device="cuda", graphs="on")
    result = runner.generate(job_of(tiny_h3, **options, precision="int8", attention="int8"))
    assert psnr(read_pngs(result.output), read_pngs(expected.output)) > 28
