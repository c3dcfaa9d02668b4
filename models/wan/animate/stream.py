"""Animate 2's driving stream: the driving video's tokens, which go through the same blocks as the generated ones.

They never see the generated stream, and their timestep is fixed, so they are the same at every step. The first
prediction runs them beside the generated stream, block by block, and later ones read the cache. If the whole cache fits
nowhere, the first blocks are left out of it, and run again in every prediction.
"""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from models.wan.animate.attention import DrivingKeys, Pattern, log_zero_keys
from models.wan.animate.cache import DeviceCache, HostCache
from models.wan.block import Block
from models.wan.conditioning.base import DrivingInputs
from models.wan.rope import rope_table
from models.wan.state import Pass
from models.wan.tokens import grid_of
from models.wan.transformer import WanTransformer
from shared.attention.sparse.sparsity import Grid
from shared.execution import Execution
from shared.memory.link import link_to

TIMESTEP = 1.0  # on the scale of 0 to 1000


def in_whole_frames(run: Execution, generated: Grid) -> Execution:
    """The same settings, with chunks of as many whole frames as fit in one, and at least one frame."""
    frame_tokens = prod(generated[1:])
    return replace(run, chunk=run.chunk and max(run.chunk // frame_tokens, 1) * frame_tokens)


class DrivingStream:
    """One window's driving stream under one set of weights."""

    def __init__(
        self, model: WanTransformer, inputs: DrivingInputs, text: Tensor, generated: Grid, run: Execution, riflex: bool
    ) -> None:
        """`text` is the driving prompt's embeddings, and `generated` the grid of the other stream."""
        self._model = model
        self._run = run
        self._latents = inputs.latents[0]
        self._time = model.embed_time(torch.tensor([TIMESTEP]))
        self._text = model.embed_text(text[None])[0]
        self._image = model.embed_image(inputs.clip)[0]

        grid = grid_of(inputs.latents)
        zero_keys = log_zero_keys(generated, grid, inputs.slots, inputs.bias)
        self._pattern = Pattern(
            frame_tokens=prod(generated[1:]),
            driving_frame_tokens=prod(grid[1:]),
            driving_rope=_rope_beside(generated, grid, model, riflex),
            bias=inputs.bias,
            log_zero_keys=None if zero_keys is None else zero_keys.to(model.device),
        )
        self._link = link_to(model.device)
        self._cache = HostCache(self._link) if run.driving_cache.in_ram else DeviceCache()
        self._state: Pass | None = None  # the stream, while a prediction runs it

    @torch.no_grad()
    def advance(self, layer: int, block: Block) -> DrivingKeys:
        """What the generated stream sees in this block. A prediction calls this for each block in turn."""
        if layer in self._cache:
            return DrivingKeys(self._cache.get(layer), self._pattern)

        if layer == 0:
            rope = self._pattern.driving_rope
            self._state = self._model.embed_stream(self._latents, self._time, self._text, self._image, rope, self._run)
        assert self._state is not None
        normed = block.self_attention_input(self._state, self._run)
        computed = self._link.compute_mark()
        if layer + 1 == self._model.config.layers or layer + 1 in self._cache:
            self._state = None  # nothing needs this block's output
        else:
            block(self._state, self._run)
        if layer >= self._run.driving_cache.recomputed:
            self._cache.put(layer, normed, computed)  # last, so that the device has work while it is copied
        return DrivingKeys(normed, self._pattern)

    def close(self) -> None:
        """Frees the cache."""
        self._cache.close()
        self._state = None


def _rope_beside(generated: Grid, driving: Grid, model: WanTransformer, riflex: bool) -> Tensor:
    """The driving stream's rotary table. Its frames start at 1, and its columns where the generated ones end."""
    frames, _, first_column = generated
    _, rows, columns = driving
    both = frames, rows, first_column + columns
    table = rope_table(both, model.config.dim // model.config.heads, model.device, riflex)
    return table.unflatten(0, both)[1:, :, first_column:].contiguous().flatten(0, 2)
