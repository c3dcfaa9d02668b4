"""Wan's transformer block: self-attention, cross-attention and a feed-forward layer, each added to the stream.

A block is a function of its weights and its inputs, with static shapes and no host sync. Only self-attention's K and V
need every token, so everything else runs chunk by chunk.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.wan.attention import CrossAttention, SelfAttention
from models.wan.state import Pass
from shared.execution import Execution, Norm, chunks_of
from shared.kernels.plain import Kernels, Rows
from shared.weights.linear import Affine, Linear, Weights, frozen, within


class FeedForward(nn.Module):
    """Linear, GELU, linear."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.up = Linear(within(weights, "0"))
        self.down = Linear(within(weights, "2"))

    def forward(self, normed: Rows, kernels: Kernels) -> Tensor:
        hidden = kernels.gelu(self.up(normed, kernels), self.down.takes)
        out: Tensor = self.down(hidden, kernels)
        return out


class Modulation(NamedTuple):
    """The norm before each of a block's layers and the gate after it, at one timestep. Cross-attention has no gate."""

    self_norm: Norm
    self_gate: Tensor
    cross_norm: Norm
    ffn_norm: Norm
    ffn_gate: Tensor


class Block(nn.Module):
    """One block, built on tensors that it does not copy. They may be a GPU buffer that offloading refills."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__()
        self.modulation = frozen(weights["modulation"])
        self.self_attn = SelfAttention(within(weights, "self_attn"), heads)
        self.norm3 = Affine(within(weights, "norm3"))
        self.cross_attn = CrossAttention(within(weights, "cross_attn"), heads)
        self.ffn = FeedForward(within(weights, "ffn"))

    def forward(self, state: Pass, run: Execution) -> None:
        """Updates `state.x` in place."""
        self._transform(state.x, state, run)

    def _transform(self, stream: Tensor, state: Pass, run: Execution) -> None:
        self_norm, self_gate, cross_norm, ffn_norm, ffn_gate = self._modulate(state.time)
        chunks = chunks_of(stream, state.groups, run)
        video = self.self_attn.prepare(chunks, self_norm, state, run)  # K and V of every token
        text = self.cross_attn.prepare(state, run.kernels)
        for x in chunks:
            x.add(self.self_attn(x.norm(self_norm), x.rows, video, run), self_gate)
            x.add(self.cross_attn(x.norm(cross_norm), text, run.kernels))
            x.add(self.ffn(x.norm(ffn_norm), run.kernels), ffn_gate)
            x.flush()

    def forward_sharing_self_attention(self, states: Sequence[Pass], run: Execution) -> None:
        """`forward` for passes that differ only in their text, as the two of guidance do before the first block.

        Their self-attention is equal, so it is computed once.
        """
        self_norm, self_gate, cross_norm, ffn_norm, ffn_gate = self._modulate(states[0].time)
        lanes = [chunks_of(state.x, state.groups, run) for state in states]
        video = self.self_attn.prepare(lanes[0], self_norm, states[0], run)
        texts = [self.cross_attn.prepare(state, run.kernels) for state in states]
        for chunks in zip(*lanes, strict=True):  # the same tokens of each pass
            attended = self.self_attn(chunks[0].norm(self_norm), chunks[0].rows, video, run)
            for x in chunks:
                x.add(attended, self_gate)
                x.cache_norm(cross_norm)  # lets `attended` be freed; an 8-bit norm takes less memory
            del attended
            for x, text in zip(chunks, texts, strict=True):
                x.add(self.cross_attn(x.norm(cross_norm), text, run.kernels))
                x.add(self.ffn(x.norm(ffn_norm), run.kernels), ffn_gate)
                x.flush()

    def self_attention_input(self, state: Pass, run: Execution) -> Rows:
        """The norm of all tokens, in the form in which self-attention's linears take it."""
        self_norm = self._modulate(state.time).self_norm
        parts = [chunk.norm(self_norm) for chunk in chunks_of(state.x, state.groups, run)]
        as_bytes = torch.cat([part.data.view(torch.uint8) for part in parts])  # not every device joins FP8 tensors
        scales = [part.scale for part in parts if part.scale is not None]
        return Rows(as_bytes.view(parts[0].data.dtype), torch.cat(scales) if scales else None, parts[0].rotation)

    def _modulate(self, time: Tensor) -> Modulation:
        assert self.norm3.bias is not None
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = time + self.modulation.view(6, 1, -1)
        return Modulation(
            self_norm=Norm(1 + scale, shift, self.self_attn.q.takes),
            self_gate=gate,
            cross_norm=Norm(self.norm3.weight[None], self.norm3.bias[None], self.cross_attn.q.takes),
            ffn_norm=Norm(1 + ffn_scale, ffn_shift, self.ffn.up.takes),
            ffn_gate=ffn_gate,
        )


class ControlBlock(Block):
    """A VACE block: an ordinary block on the control stream, whose projection is added to the main one as a hint."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.after_proj = Linear(within(weights, "after_proj"))

    def forward(self, state: Pass, run: Execution) -> None:
        """Updates `state.control` and `state.x` in place."""
        if state.control is None:
            return
        self._transform(state.control, state, run)
        for x in chunks_of(state.x, state.groups, run):
            control = run.kernels.quantise(state.control[x.rows], self.after_proj.takes)
            x.add(self.after_proj(control, run.kernels), state.control_gate)
            x.flush()


def build_block(weights: Weights, heads: int) -> Block:
    """The kind of block that `weights` belong to."""
    if "after_proj.weight" in weights:
        return ControlBlock(weights, heads)
    return Block(weights, heads)
