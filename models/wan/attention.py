"""A block's two attention layers. Each prepares its keys and values once, then takes queries chunk by chunk."""

from collections.abc import Callable
from functools import partial, reduce

from torch import Tensor, nn

from models.wan.config import TEXT_ROWS
from models.wan.state import Pass, context_shape
from shared.attention.backend import Fusing
from shared.execution import Chunk, Execution
from shared.kernels.plain import Context, Encoding, Kernels, Rows
from shared.sampling.guidance import guide_attention
from shared.weights.linear import Affine, Linear, Weights, within

Attend = Callable[..., Tensor]


class Projections(nn.Module):
    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (Linear(within(weights, name)) for name in "qkvo")
        self.norm_q, self.norm_k = (Affine(within(weights, name)) for name in ("norm_q", "norm_k"))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.view(1, len(x), self.heads, -1)


class SelfAttention(Projections):
    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        gate = within(weights, "to_gate_compress")
        self.to_gate_compress = Linear(gate) if gate else None

    def prepare(self, chunks: list[Chunk], normed: Callable[[Chunk], Rows], run: Execution) -> Attend:
        shape = sum(len(chunk.x) for chunk in chunks), chunks[0].x.shape[1]
        k, v = (chunks[0].x.new_empty(shape, dtype=self.k.gives) for _ in "kv")
        for chunk in chunks:
            h = normed(chunk)
            run.kernels.rms_rope(self.k(h, run.kernels, k[chunk.rows]), self.norm_k.weight, chunk.rope)
            self.v(h, run.kernels, v[chunk.rows])
            del h
        return (run.sparse or run.attention).prepare(self.split_heads(k), self.split_heads(v))

    def forward(self, h: Rows, chunk: Chunk, attend: Attend, run: Execution) -> Tensor:
        kernels, weight = run.kernels, self.norm_q.weight
        if self.to_gate_compress is not None and run.sparse is not None:
            attend = partial(attend, gate=self.split_heads(self.to_gate_compress(h, kernels)))
        x = self.q(h, kernels)
        if isinstance(attend, Fusing):
            x, scale, _ = attend.raw(self.split_heads(x), weight, chunk.rope, self.o.takes.dtype)
        else:
            x = attend(self.split_heads(kernels.rms_rope(x, weight, chunk.rope)), chunk.rows.start)
            x, scale = x.flatten(2)[0].contiguous(), None
        rows = kernels.quantise(x, self.o.takes) if scale is None else Rows(x, scale)
        del x
        out: Tensor = self.o(rows, kernels)
        return out


class CrossAttention(Projections):
    """Always exact: over so few keys, 8 bits would save nothing."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.sees_image = "k_img.weight" in weights
        if self.sees_image:
            self.k_img, self.v_img = (Linear(within(weights, name)) for name in ("k_img", "v_img"))
            self.norm_k_img = Affine(within(weights, "norm_k_img"))

    def project(self, state: Pass, kernels: Kernels) -> Tensor:
        """[(K, V), rows, dim]: of the text and then the image. They do not change from step to step."""
        text, both = state.text.flatten(0, 1), state.text.new_empty(context_shape(state.text, state.image))
        parts = [(text, both[:, : len(text)], self.k, self.norm_k, self.v)]
        if self.sees_image and state.image is not None:
            parts.append((state.image, both[:, len(text) :], self.k_img, self.norm_k_img, self.v_img))
        for tokens, (k, v), to_k, norm, to_v in parts:
            rows = kernels.quantise(tokens, to_k.takes)
            kernels.rms_rope(to_k(rows, kernels, k), norm.weight, None)
            to_v(rows, kernels, v)
        return both

    def prepare(self, state: Pass, kernels: Kernels) -> Callable[[Tensor], Rows]:
        both = (self.project(state, kernels) if state.context is None else state.context).unflatten(2, (self.heads, -1))
        (prompts, rows, _), takes = state.text.shape, self.o.takes
        texts = [Context(k, v, TEXT_ROWS + 1 - rows) for k, v in both[:, : prompts * rows].split(rows, 1)]
        images = [Context(*both[:, prompts * rows :])] if self.sees_image and state.image is not None else []

        def attend(q: Tensor) -> Rows:
            if state.nag_scale is None:
                return kernels.attend_contexts(q, self.norm_q.weight, texts + images, takes)
            unrounded = Encoding(q.dtype)
            each = (kernels.attend_contexts(q, self.norm_q.weight, [one], unrounded).data for one in texts + images)
            out = guide_attention(self.split_heads(next(each)), self.split_heads(next(each)), state.nag_scale)
            return kernels.quantise(reduce(Tensor.add_, each, out.view(q.shape)), takes)

        return attend

    def forward(self, h: Rows, attend: Callable[[Tensor], Rows], kernels: Kernels) -> Tensor:
        out: Tensor = self.o(attend(self.q(h, kernels)), kernels)
        return out
