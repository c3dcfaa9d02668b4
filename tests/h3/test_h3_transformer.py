"""H3's transformer alone: its 8-bit paths on rows of the real sizes, and its memory at the real shapes."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from models.footprint import WindowSize
from models.h3.block import Block, zero_biases
from models.h3.config import TransformerConfig
from models.h3.footprint import PROMPT_ROWS, WORKSPACE, H3Footprint
from models.h3.lengths import audio_latents, grid_of
from models.h3.loading import LoadedTransformer
from models.h3.modulation import Modulation, times_at
from models.h3.sequence import Latents, Layout, Prompt, patchify
from models.h3.transformer import Context, H3Transformer
from models.h3.transformer_files import read_config
from reelwright.render.disk_caches import block_cache
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.plain import FP8
from shared.weights.precision import Precision
from tests.measures import relative_error
from tests.memory.test_block_footprint import path  # noqa: F401 (a fixture)
from tests.memory.test_footprint import LiveBytes, no_collector  # noqa: F401 (a fixture)

CPU = torch.device("cpu")
LAYOUT = Layout(text=21, keyframes=(), audio_length=37, grid=(7, 4, 6))
TIMES = times_at(video_sigma=0.9, audio_sigma=0.6)
meta = partial(torch.empty, device="meta")


@pytest.fixture(scope="module")
def loud(tiny_h3, tmp_path_factory):
    """A transformer with the sizes reported of the real one: text near 96,000, and feed-forward outputs of millions."""
    folder = shutil.copytree(tiny_h3 / "transformer", tmp_path_factory.mktemp("loud") / "transformer")
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["context_embedder.weight"] *= 3e4
    tensors["token_refiner.final_norm.weight"] *= 3e4
    tensors["token_refiner.final_norm.weight"][7] *= 30
    tensors["transformer_blocks.1.ff.net.2.weight"][5] *= 2e6  # one channel, as in trained models
    save_file(tensors, file, {"format": "pt"})
    return folder


def updates(folder, latents, text, linears=torch.float32, compute=torch.float32, **execution):
    """What the blocks add to the rows of the video and of the audio, in the loud channel and in the others."""
    loaded = LoadedTransformer(folder, read_config(folder), Precision(linears, compute), CPU, block_cache())
    model = loaded.with_blocks([loaded.block(index, CPU) for index in range(2)])
    context = model.context(LAYOUT, Prompt(text, torch.zeros(len(text), dtype=torch.bool)))
    state = model.embed(latents, context, Execution())
    before = state.x.clone()
    model.run_blocks([state], model.once.modulations([TIMES]), Execution(**execution))
    return in_parts(state.x - before)


def in_parts(x):
    is_loud = torch.arange(x.shape[1]) == 5
    return [x[rows][:, channels] for rows in (LAYOUT.video_rows, LAYOUT.audio_rows) for channels in (is_loud, ~is_loud)]


def worst_error(parts, expected):
    return max(relative_error(*pair) for pair in zip(parts, expected, strict=True))


@pytest.fixture
def inputs():
    return Latents(torch.randn(24, 7, 8, 12), torch.randn(2, LAYOUT.audio_length, 32)), torch.randn(LAYOUT.text, 32)


@torch.no_grad()
def test_rows_of_millions_match_diffusers_in_any_chunks(loud, inputs):
    latents, text = inputs
    peer = MiniMaxH3Transformer3DModel.from_pretrained(loud)
    streams = []
    peer.transformer_blocks[0].register_forward_pre_hook(lambda block, arguments: streams.append(arguments[0][0]))
    peer.transformer_blocks[1].register_forward_hook(lambda block, arguments, out: streams.append(out[0]))
    rows = torch.arange(len(LAYOUT))
    groups = LAYOUT.groups(torch.zeros(LAYOUT.text, dtype=torch.bool))
    peer(
        *(x[None] for x in (patchify(latents.video), latents.audio.flatten(0, 1), text)),
        *(torch.tensor(TIMES), groups, groups, LAYOUT.positions()),
        *(rows[LAYOUT.video_rows], rows[LAYOUT.audio_rows], rows[: LAYOUT.text]),
    )
    before, after = streams
    assert before[: LAYOUT.text].abs().max() > 1e6
    assert after[LAYOUT.video_rows].abs().max() > 1e6
    for chunk in (None, 64):
        assert worst_error(updates(loud, *inputs, chunk=chunk), in_parts(after - before)) < 1e-4


@pytest.mark.parametrize(("linears", "limit"), [(torch.bfloat16, 0.03), (torch.int8, 0.05), (FP8, 0.12)])
def test_no_stream_of_a_fast_path_suffers_from_the_size_of_another(loud, inputs, linears, limit):
    fast = updates(loud, *inputs, linears, torch.bfloat16, attention=Attention("int8"), chunk=128)
    assert worst_error(fast, updates(loud, *inputs)) < limit


def meta_block(shapes, linears):
    """A block as it is after conversion."""
    weights = {name: meta(len(bias), dtype=torch.bfloat16) for name, bias in zero_biases(shapes).items()}
    for name, shape in shapes.items():
        weights[name] = meta(shape, dtype=linears if len(shape) == 2 else torch.float32)
        if len(shape) == 2 and linears == torch.int8:
            weights[name.replace("weight", "scale")] = meta(shape[0], 1)
    return Block(weights)


def peak_of_a_pass(config, block, window, run, sparse=None):
    """The most bytes that the tensors of a pass take at once, on the meta device."""
    layout = Layout(PROMPT_ROWS, (), audio_latents(window.frames), grid_of(*window[:3]))
    stem = {name: meta(shape) for name, shape in config.stem_shapes().items()}
    model = H3Transformer(config, stem, None, [block] * config.layers, torch.bfloat16)
    with LiveBytes() as tensors:
        rows = len(layout)
        context = Context(layout, meta(PROMPT_ROWS, config.dim), meta(rows, dtype=torch.int64), meta(rows, 48, 2))
        video = meta(24, layout.grid[0], window.height // 16, window.width // 16)
        modulation = Modulation(meta(config.layers, 6, 4, config.dim), meta(2, 4, config.dim))
        model.predict(Latents(video, meta(2, layout.audio_length, 32)), context, modulation, run, sparse)
    return tensors.peak


def footprint_of(config, window, linears, kernels, attention):
    sizes = dict.fromkeys(["compute_bytes", "text_bytes", "vae_bytes"], 2) | {"linear_bytes": linears.itemsize}
    fused = type(kernels).__name__ != "Kernels"
    return H3Footprint(config, window, {}, passes=1, steps=4, **sizes, attention=attention.mode, fused=fused)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("chunks", [1, 3])
def test_a_pass_at_the_real_shapes_stays_just_below_its_footprint(path, chunks):  # noqa: F811
    linears, kernels, attention = path
    config, window = replace(TransformerConfig(), layers=2), WindowSize(124, 768, 1344)
    footprint = footprint_of(config, window, *path)
    chunk = -(-footprint.tokens // chunks)
    block = meta_block(config.block_shapes(), linears)
    peak = peak_of_a_pass(config, block, window, Execution(kernels, attention, chunk=chunk))
    predicted = footprint.to_denoise(chunk, 1) - WORKSPACE
    assert peak < predicted < (1.5 if footprint.fused else 3) * peak
