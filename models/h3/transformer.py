"""The H3 diffusion transformer, for inference.

What depends only on the prompt or on the timestep is computed once: see `Context` and `modulation.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.h3.attention import SparseLayer, SparseMethod
from models.h3.block import Block, Pass, modulated
from models.h3.config import AUDIO, EPSILON, ROPE_FREQUENCIES, VIDEO, TransformerConfig
from models.h3.footprint import REFINER_CHUNK
from models.h3.modulation import LayerWeights, Modulation, Times
from models.h3.sequence import GROUP_MODALITIES, Latents, Layout, Prompt, patchify, unpatchify
from shared.execution import Execution, chunks_of
from shared.kernels.plain import Encoding
from shared.weights.checkpoint import real_value
from shared.weights.linear import Dense, Weights, within

GATES = [2, 5]  # the rows of a block's modulation that scale its two layers


class Context(NamedTuple):
    """What all of a clip's passes share, on the device."""

    layout: Layout
    conditions: Tensor  # the first rows of the residual stream: the refined text, and the keyframes
    groups: Tensor
    rope: Tensor


class Sparse(NamedTuple):
    """Sparse attention for a pass."""

    method: SparseMethod
    dense_layers: int = 0


class OnceAJob(NamedTuple):
    """The layers that stay in the file until they are needed."""

    weights: LayerWeights
    refiner: Callable[[], Iterable[Block]]  # loads its blocks one at a time
    modulations: Callable[[list[Times]], list[Modulation]]


class H3Transformer:
    """Predicts the velocities of a clip's noisy video and audio. They point towards the data.

    Linears and attention run in `dtype`; the residual stream, norms, inputs and heads in fp32.
    """

    def __init__(
        self, config: TransformerConfig, stem: Weights, once: OnceAJob, blocks: Iterable[Block], dtype: torch.dtype
    ) -> None:
        """`blocks` yields the blocks in running order, from wherever they live. It is iterated once a pass."""
        self.config = config
        self.blocks = blocks
        self.dtype = dtype
        self.device = stem["video_in.weight"].device
        self.once = once
        self._video_in = Dense(within(stem, "video_in"))
        self._audio_in = Dense(within(stem, "audio_in"))
        self._head_norm = stem["head.norm.weight"]
        self._video_head = Dense(within(stem, "head.video"))
        self._audio_head = Dense(within(stem, "head.audio"))

    @torch.no_grad()
    def context(self, layout: Layout, prompt: Prompt, keyframes: Tensor | None = None) -> Context:
        """Refines the prompt, and embeds the keyframes: their noised latents [channels, keyframes, height, width]."""
        conditions = [self._refine(prompt.rows)]
        if keyframes is not None:
            conditions.append(self._video_in(patchify(keyframes.to(self.device))))
        groups = layout.groups(prompt.is_picture)
        return Context(layout, torch.cat(conditions), groups.to(self.device), layout.rope().to(self.device))

    @torch.no_grad()
    def predict(
        self, latents: Latents, context: Context, modulation: Modulation, run: Execution, sparse: Sparse | None = None
    ) -> Latents:
        """One pass. The velocities are fp32, in the shapes of the latents."""
        state = run.graphs.hold(0, self.embed(latents, context, run))
        self.run_blocks([state], [modulation], run, sparse)
        layout = context.layout
        shift, scale = modulation.head.to(self.device, torch.float32)

        def head(linear: Dense, rows: slice, group: int) -> Tensor:
            norm = modulated(self._head_norm, shift[None, group], scale[None, group], Encoding(torch.float32))
            return torch.cat([linear(chunk.norm(norm).data) for chunk in chunks_of(state.x[rows], None, run)])

        video = unpatchify(head(self._video_head, layout.video_rows, VIDEO), layout.grid)
        return Latents(video, head(self._audio_head, layout.audio_rows, AUDIO).view(latents.audio.shape))

    def embed(self, latents: Latents, context: Context, run: Execution) -> Pass:
        """The sequence as it enters the first block."""
        layout = context.layout
        x = context.conditions.new_empty(len(layout), self.config.dim)
        x[: len(context.conditions)] = context.conditions
        x[layout.audio_rows] = self._audio_in(latents.audio.to(self.device).flatten(0, 1))
        patches = patchify(latents.video.to(self.device))
        for chunk in chunks_of(x[layout.video_rows], None, run):
            chunk.values.copy_(self._video_in(patches[chunk.rows]))
        return Pass(x, context.groups, context.rope, x.new_empty(6, len(GROUP_MODALITIES), self.config.dim))

    def run_blocks(
        self, states: Sequence[Pass], modulations: Sequence[Modulation], run: Execution, sparse: Sparse | None = None
    ) -> None:
        """Runs each block on all the states before the next, so that an offloaded block is fetched once."""
        tables = [modulation.blocks.to(self.device) for modulation in modulations]
        for layer, block in enumerate(self.blocks):
            for lane, (state, table) in enumerate(zip(states, tables, strict=True)):
                state.modulation.copy_(table[layer])  # to the address that a graph reads
                if sparse and layer >= sparse.dense_layers:  # no graph: a method may differ from layer to layer
                    block(state, run, SparseLayer(sparse.method, layer))
                else:
                    run.graphs.run(block, lane, partial(block, state, run))
            run.between_blocks()

    def _refine(self, text: Tensor) -> Tensor:
        """The text's rows in the transformer's width. The refiner's blocks are exact, with no modulation or RoPE."""
        text_in = Dense(within(self.once.weights("text_in."), "text_in"))
        x = text_in(text.to(self.device, self.dtype)).float()
        neutral = x.new_zeros(6, 1, self.config.dim)
        neutral[GATES] = 1
        identity_rope = x.new_tensor([1, 0]).repeat(len(x), 3 * ROPE_FREQUENCIES, 1)
        for block in self.once.refiner():
            block(Pass(x, None, identity_rope, neutral), Execution(chunk=REFINER_CHUNK))
            del block  # before the next is loaded
        weight = real_value(self.once.weights("refiner_norm."), "refiner_norm.weight", self.device, torch.float32)
        return F.rms_norm(x, weight.shape, weight, EPSILON)
