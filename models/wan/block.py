"""A Wan block: a function of its weights and its inputs, with static shapes and no host sync.

Only K and V need every token, so all else runs chunk by chunk.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from models.wan.state import Chunk, Execution, Pass, chunks_of
from shared.kernels.plain import Kernels, Rows
from shared.sampling.guidance import guide_attention
from shared.weights.linear import Affine, Linear, Weights, frozen, within

Attend = Callable[[Tensor, int], Tensor]


class Projections(nn.Module):
    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (Linear(within(weights, name)) for name in "qkvo")
        self.norm_q, self.norm_k = (Affine(within(weights, name)) for name in ("norm_q", "norm_k"))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.view(1, len(x), self.heads, -1)

    def forward(self, h: Rows, chunk: Chunk, attend: Attend, rope: Tensor | None = None) -> Tensor:
        kernels = chunk.kernels
        x = self.split_heads(kernels.rms_rope(self.q(h, kernels), self.norm_q.weight, rope))
        x = attend(x, chunk.rows.start).flatten(2)[0].contiguous()
        rows = kernels.quantise(x, self.o.takes)
        del x
        out: Tensor = self.o(rows, kernels)
        return out


class SelfAttention(Projections):
    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        gate = within(weights, "to_gate_compress")
        self.to_gate_compress = Linear(gate) if gate else None

    def prepare(self, chunks: list[Chunk], weight: Tensor, bias: Tensor, run: Execution) -> Attend:
        shape = sum(len(chunk.x) for chunk in chunks), chunks[0].x.shape[1]
        k, v = (chunks[0].x.new_empty(shape, dtype=self.k.gives) for _ in "kv")
        for chunk in chunks:
            h = chunk.norm(weight, bias, self.k.takes)
            run.kernels.rms_rope(self.k(h, run.kernels, k[chunk.rows]), self.norm_k.weight, chunk.rope)
            self.v(h, run.kernels, v[chunk.rows])
            del h
        return (run.sparse or run.attention).prepare(self.split_heads(k), self.split_heads(v))

    def gated(self, attend: Callable[..., Tensor], h: Rows, run: Execution) -> Attend:
        if self.to_gate_compress is None or run.sparse is None:
            return attend
        return partial(attend, gate=self.split_heads(self.to_gate_compress(h, run.kernels)))


class CrossAttention(Projections):
    """Always exact: over so few keys, 8 bits would save nothing."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.sees_image = "k_img.weight" in weights
        if self.sees_image:
            self.k_img, self.v_img = (Linear(within(weights, name)) for name in ("k_img", "v_img"))
            self.norm_k_img = Affine(within(weights, "norm_k_img"))

    def prepare(self, state: Pass, kernels: Kernels) -> Attend:
        text = self._attend_to_text(state, kernels)
        if not self.sees_image or state.image is None:
            return text
        image = self._attend_to(state.image, self.k_img, self.norm_k_img, self.v_img, kernels)
        return lambda q, offset: text(q, offset).add_(image(q, offset))

    def _attend_to_text(self, state: Pass, kernels: Kernels) -> Attend:
        wanted = self._attend_to(state.text, self.k, self.norm_k, self.v, kernels)
        if state.unwanted is None or (scale := state.nag_scale) is None:
            return wanted
        unwanted = self._attend_to(state.unwanted, self.k, self.norm_k, self.v, kernels)
        return lambda q, offset: guide_attention(wanted(q, offset), unwanted(q, offset), scale)

    def _attend_to(self, context: Tensor, to_k: Linear, norm: Affine, to_v: Linear, kernels: Kernels) -> Attend:
        rows = kernels.quantise(context, to_k.takes)
        k = self.split_heads(kernels.rms_rope(to_k(rows, kernels), norm.weight, None)).transpose(1, 2)
        v = self.split_heads(to_v(rows, kernels)).transpose(1, 2)
        return lambda q, offset: F.scaled_dot_product_attention(q.transpose(1, 2), k, v).transpose(1, 2)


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

    def forward(self, state: Pass, run: Execution) -> None:
        self.transform(state.x, state, run)

    def transform(self, stream: Tensor, state: Pass, run: Execution) -> None:
        assert self.norm3.bias is not None
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = state.time + self.modulation.view(6, 1, -1)
        scale, ffn_scale = 1 + scale, 1 + ffn_scale
        chunks = chunks_of(stream, state, run)
        video = self.self_attn.prepare(chunks, scale, shift, run)
        context = self.cross_attn.prepare(state, run.kernels)
        for x in chunks:
            # Each norm first adds the branch before it, which saves a trip through memory.
            h = x.norm(scale, shift, self.self_attn.q.takes)
            h = x.norm(
                self.norm3.weight[None], self.norm3.bias[None], self.cross_attn.q.takes,
                add=self.self_attn(h, x, self.self_attn.gated(video, h, run), x.rope), gate=gate,
            )  # fmt: skip
            h = x.norm(ffn_scale, ffn_shift, self.ffn.up.takes, add=self.cross_attn(h, x, context))
            x.add(self.ffn(h, run.kernels), ffn_gate)


class ControlBlock(Block):
    """A VACE block: an ordinary block on the control stream, whose projection steers the main one."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.after_proj = Linear(within(weights, "after_proj"))

    def forward(self, state: Pass, run: Execution) -> None:
        if state.control is None:
            return
        self.transform(state.control, state, run)
        for x in chunks_of(state.x, state, run):
            hint = run.kernels.quantise(state.control[x.rows], self.after_proj.takes)
            x.add(self.after_proj(hint, run.kernels), state.control_gate)


def build_block(weights: Weights, heads: int) -> Block:
    return (ControlBlock if "after_proj.weight" in weights else Block)(weights, heads)
