"""One prediction against a plain formula: a single softmax over the official code's packed buffers."""

from dataclasses import replace
from functools import cache, partial
from math import inf

import pytest
import torch
from diffusers.models.transformers import transformer_wan_animate_2 as theirs

from models.wan.animate.stream import DrivingStream, in_whole_frames
from models.wan.block import build_block
from models.wan.conditioning.base import DrivingInputs
from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from models.wan.tokens import grid_of
from models.wan.transformer import WanTransformer
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.memory.driving_cache import DrivingCache
from shared.weights.conversion import convert_block
from shared.weights.linear import within
from shared.weights.precision import DTYPES
from tests.measures import relative_error
from tools.random_animate import TINY, empty_transformer, stream_arguments
from tools.random_model import random_tensor

CLIP = 32
FRAMES = 3  # latent frames of the video
GRID = 2, 3  # a generated frame's rows and columns of tokens
WIDE = {"dim": 256, "ffn_dim": 512}  # heads of 128, for the kernels


@cache
def peer_of(dim=32, ffn_dim=48):
    torch.manual_seed(0)
    peer = empty_transformer(CLIP, **TINY | {"dim": dim, "ffn_dim": ffn_dim, "num_layers": 3})
    weights = {name: random_tensor(name, tensor.shape, torch.float32) for name, tensor in peer.state_dict().items()}
    for name, tensor in weights.items():
        if name.startswith("blocks") and name.endswith("modulation"):
            tensor[:, 2] += 1  # self-attention's gate, so that a fault there shows
    peer.load_state_dict(weights, assign=True)
    return peer.requires_grad_(False)


def model_of(peer, linears="fp32", compute="fp32", device="cpu"):
    weights = {name: tensor.to(device) for name, tensor in with_official_names(peer.state_dict()).items()}
    config = TransformerConfig.from_shapes({name: tensor.shape for name, tensor in weights.items()}, heads=2)
    convert = partial(convert_block, linears=DTYPES[linears], compute=DTYPES[compute], device=torch.device(device))
    blocks = [build_block(convert(within(weights, name)), config.heads) for name in config.block_names()]
    return WanTransformer(config, weights, blocks, DTYPES[compute])


class Case:
    """Random inputs of both streams."""

    def __init__(self, grid=GRID, driving_grid=GRID, slots=None, bias=0.0):
        self.latents = torch.randn(1, 36, FRAMES + 1, 2 * grid[0], 2 * grid[1])
        self.text, self.driving_text = torch.randn(2, 4, TINY["text_dim"])
        self.clip, driving_clip = torch.randn(2, 1, 5, CLIP)
        driving_latents = torch.randn(1, 36, FRAMES, 2 * driving_grid[0], 2 * driving_grid[1])
        self.driving = DrivingInputs(driving_latents, driving_clip, slots or (FRAMES, grid[0] * grid[1]), bias)

    def ours(self, model, run=None, predictions=1):
        run = run or Execution()
        grid = grid_of(self.latents)
        stream = DrivingStream(model, self.driving, self.driving_text, grid, run, riflex=False)
        given = model.embed_time(torch.tensor([[700.0]])), model.embed_text(self.text[None]), in_whole_frames(run, grid)
        predict = partial(model.predict, self.latents, *given, model.embed_image(self.clip), drive=stream.advance)
        velocities = torch.cat([predict() for _ in range(predictions)]).cpu()
        stream.close()
        return velocities

    def by_formula(self, peer, monkeypatch):
        """diffusers' layers pack the buffers as the official code does. The attention over them is written out."""
        slot_frames, slots = self.driving.slots
        dense = theirs.dispatch_attention_fn

        def attention(q, k, v, attn_mask, **options):
            if attn_mask is None:
                return dense(q, k, v, **options)
            query_frame = torch.arange(q.shape[1])[:, None] // slots
            key = torch.arange(k.shape[1])
            is_generated = key < (slot_frames + 1) * slots
            is_own_driving = (key >= q.shape[1]) & ((key - q.shape[1]) // slots == query_frame - 1)
            logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
            logits += self.driving.bias * (key // slots == 1)
            weights = logits.where(is_generated | is_own_driving, -inf).softmax(3)
            return torch.einsum("bhqk,bkhd->bqhd", weights, v)

        monkeypatch.setattr(theirs, "dispatch_attention_fn", attention)
        monkeypatch.setattr(peer, "create_mask", lambda *_: "masked")
        peer.register_to_config(refer_offset_w=grid_of(self.latents)[2])
        driving_grid = torch.tensor([grid_of(self.driving.latents)])
        call = partial(peer, timestep=torch.tensor([700.0]), kv_cache=theirs.WanAnimate2KVCache(len(peer.blocks)))

        driving = stream_arguments(self.driving.latents, self.driving_text, self.driving.clip)
        call(**driving, kv_cache_mode="extract", offset_grid_sizes=driving_grid)
        generated = stream_arguments(self.latents, self.text, self.clip)
        buffers = {"origin_len": 4 * slot_frames - 3, "origin_area": [16, 16 * slots]}
        return call(**generated, **buffers, kv_cache_mode="cached", reference_grid_sizes=driving_grid).sample[0][None]


@pytest.mark.parametrize(
    "differences",
    [
        {},
        {"bias": -1.3},
        {"driving_grid": (3, 2)},
        {"slots": (FRAMES, 8)},
        {"slots": (FRAMES + 2, 6)},
        {"bias": -1.3, "driving_grid": (4, 2), "slots": (FRAMES + 2, 9)},
    ],
    ids=["none", "distilled", "own shape", "larger area", "short window", "all"],
)
def test_each_difference_from_diffusers_follows_the_formula(differences, monkeypatch):
    case = Case(**differences)
    model = model_of(peer_of())
    expected = case.by_formula(peer_of(), monkeypatch)
    for chunk in (None, 1, 13):  # all frames at once, one, and two
        assert relative_error(case.ours(model, Execution(chunk=chunk)), expected) < 2e-5

    if differences:  # without the difference, the result is plainly another
        latents = case.driving.latents.flatten(3)[..., :24].unflatten(3, (4, 6))
        case.driving = DrivingInputs(latents, case.driving.clip, (FRAMES, 6), 0.0)
        assert relative_error(case.ours(model), expected) > 5e-3


CACHES = [DrivingCache(in_ram, recomputed) for in_ram in (False, True) for recomputed in (0, 1, 3)]


@pytest.mark.parametrize("linears", ["fp32", "int8", "fp8"])
def test_every_choice_of_cache_gives_the_same_bits_at_every_step(linears):
    case = Case(bias=-1.3)
    model = model_of(peer_of(), linears)
    expected = case.ours(model)
    for choice in CACHES:
        assert case.ours(model, Execution(driving_cache=choice), predictions=3).equal(
            expected.expand(3, -1, -1, -1, -1)
        )


@pytest.mark.parametrize(("recomputed", "runs"), [(0, 2), (2, 2 + 2 * 1), (3, 3 * 2)])
def test_a_cached_block_runs_on_the_driving_video_once(spy, recomputed, runs):
    """The last block that is computed gives only its input, so it does not run."""
    model = model_of(peer_of())
    calls = spy(type(model.blocks[0]), "forward")
    Case().ours(model, Execution(driving_cache=DrivingCache(False, recomputed)), predictions=3)
    assert sum(state.driving is None for _, state, _ in calls) == runs


def test_the_8_bit_attention_takes_every_call_and_gets_no_mask(spy):
    case = Case(driving_grid=(4, 2), slots=(FRAMES + 2, 9), bias=-1.3)
    model = model_of(peer_of())
    expected = case.ours(model)
    routed = spy(Attention, "route")
    run = Execution(attention=Attention("int8"))
    assert 0 < relative_error(case.ours(model, run), expected) < 0.03
    assert run.attention.ran == {"int8"}
    assert all(options.mask is None and options.bias is None for *_, options in routed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("linears", "attention", "limit"), [("bf16", "sdpa", 0.02), ("int8", "int8", 0.05), ("fp8", "int8", 0.1)]
)
def test_a_card_agrees_with_the_cpu_and_its_caches_with_each_other(linears, attention, limit):
    if linears == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    case = Case((30, 52), driving_grid=(51, 30), slots=(FRAMES + 1, 1570), bias=-1.3)
    expected = case.ours(model_of(peer_of(**WIDE)))
    model = model_of(peer_of(**WIDE), linears, "bf16", "cuda")
    run = Execution(load_kernels(fused=True), Attention(attention), chunk=3200)
    resident = case.ours(model, run)
    assert run.attention.ran == {attention}
    assert relative_error(resident, expected) < limit
    for choice in CACHES:
        velocities = case.ours(model, replace(run, driving_cache=choice), predictions=3)
        assert velocities.equal(resident.expand_as(velocities))
