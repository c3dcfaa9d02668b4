"""A Wan block: a function of its weights and its inputs, with static shapes and no host sync.

Only K and V need every token, so all else runs chunk by chunk.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from models.wan.attention import CrossAttention, SelfAttention
from models.wan.state import Pass, chunks_of
from shared.execution import Chunk, Execution
from shared.kernels.plain import Kernels, Rows
from shared.weights.linear import Affine, Linear, Weights, frozen, within


class FeedForward(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.up, self.down = Linear(within(weights, "0")), Linear(within(weights, "2"))

    def forward(self, h: Rows, kernels: Kernels) -> Tensor:
        out: Tensor = self.down(kernels.gelu(self.up(h, kernels), self.down.takes), kernels)
        return out


class Block(nn.Module):
    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__()
        self.modulation = frozen(weights["modulation"])
        self.self_attn = SelfAttention(within(weights, "self_attn"), heads)
        self.norm3 = Affine(within(weights, "norm3"))
        self.cross_attn = CrossAttention(within(weights, "cross_attn"), heads)
        self.ffn = FeedForward(within(weights, "ffn"))

    def forward(self, states: Sequence[Pass], run: Execution) -> None:
        """Several states must differ only in their text. They then share the self-attention."""
        self.transform([state.x for state in states], states, run)

    def transform(self, streams: Sequence[Tensor], states: Sequence[Pass], run: Execution) -> None:
        assert self.norm3.bias is not None
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = states[0].time + self.modulation.view(6, 1, -1)
        scale, ffn_scale, norm3 = 1 + scale, 1 + ffn_scale, (self.norm3.weight[None], self.norm3.bias[None])
        lanes = [chunks_of(stream, state, run) for stream, state in zip(streams, states, strict=True)]
        normed = partial(Chunk.norm, weight=scale, bias=shift, encoding=self.self_attn.q.takes)
        kept = [normed(lanes[0][0])] if len(lanes[0]) == 1 else []  # several would cost what chunks are there to save
        video = self.self_attn.prepare(lanes[0], lambda x: kept[0] if kept else normed(x), run)
        contexts = [self.cross_attn.prepare(state, run.kernels) for state in states]
        for chunks in zip(*lanes, strict=True):
            attended = self.self_attn(kept.pop() if kept else normed(chunks[0]), chunks[0], video, run)
            # Each norm first adds the branch before it, which saves a trip through memory.
            waiting = [x.norm(*norm3, self.cross_attn.q.takes, add=attended, gate=gate) for x in chunks]
            del attended
            for x, context in zip(chunks, contexts, strict=True):
                h = x.norm(
                    ffn_scale, ffn_shift, self.ffn.up.takes, add=self.cross_attn(waiting.pop(0), context, run.kernels)
                )
                x.add(self.ffn(h, run.kernels), ffn_gate)
                del h


class ControlBlock(Block):
    """A VACE block: an ordinary block on the control stream, whose projection steers the main one."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.after_proj = Linear(within(weights, "after_proj"))

    def forward(self, states: Sequence[Pass], run: Execution) -> None:
        controls = [state.control for state in states if state.control is not None]
        if not controls:
            return
        self.transform(controls, states, run)
        for control, state in zip(controls, states, strict=True):
            for x in chunks_of(state.x, state, run):
                hint = run.kernels.quantise(control[x.rows], self.after_proj.takes)
                x.add(self.after_proj(hint, run.kernels), state.control_gate)


def build_block(weights: Weights, heads: int) -> Block:
    return (ControlBlock if "after_proj.weight" in weights else Block)(weights, heads)
