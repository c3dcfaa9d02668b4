"""A block's two attention layers. Each prepares its keys and values once, then takes queries chunk by chunk."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from models.wan.animate.attention import prepare_driven
from models.wan.config import TEXT_ROWS
from models.wan.state import Pass, context_shape
from shared.attention.backend import Fusing
from shared.attention.sparse.sla import Projection
from shared.execution import Chunk, Execution, Norm
from shared.kernels.plain import Context, Encoding, Kernels, Rows
from shared.sampling.guidance import guide_attention
from shared.weights.linear import Affine, Linear, Weights, within
from shared.weights.projections import Projections


class MultiHead(Projections):
    """What both kinds of attention have: their weights, and a number of heads."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights)
        self.heads = heads

    def split_heads(self, x: Tensor) -> Tensor:
        """[tokens, dim] to [1, tokens, heads, width]."""
        return x.view(1, len(x), self.heads, -1)


class VideoKeys(NamedTuple):
    """The keys and values of all the video's tokens, ready for queries."""

    attend: Callable[..., Tensor]  # takes a chunk of queries and the position of its first
    rope: Tensor  # the rotary table, which the queries need too


class SelfAttention(MultiHead):
    """Attention among the video's tokens, through the run's attention backend or its sparse method."""

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        gate = within(weights, "to_gate_compress")  # only in models that were trained with the sparse method vsa
        self.to_gate_compress = Linear(gate) if gate else None
        projection = within(weights, "proj_l")  # likewise for sla
        self.proj_l = Affine(projection) if projection else None

    def prepare(self, chunks: list[Chunk], norm: Norm, state: Pass, run: Execution) -> VideoKeys:
        """Computes K and V chunk by chunk, and hands them to the backend."""
        if len(chunks) == 1:
            # The queries need the same norm. Caching it for several chunks would undo their saving of memory.
            chunks[0].cache_norm(norm)
        first = chunks[0].values
        shape = sum(len(chunk.values) for chunk in chunks), first.shape[1]
        k = first.new_empty(shape, dtype=self.k.gives)
        v = first.new_empty(shape, dtype=self.k.gives)
        for chunk in chunks:
            self._project(chunk.norm(norm), state.rope[chunk.rows], run.kernels, k[chunk.rows], v[chunk.rows])
        k, v = self.split_heads(k), self.split_heads(v)
        if state.driving:
            project = partial(self._project, kernels=run.kernels)
            return VideoKeys(prepare_driven(k, v, state.driving, project, run.attention), state.rope)
        attention = run.sparse or run.attention
        return VideoKeys(attention.prepare(k, v), state.rope)

    def _project(
        self, normed: Rows, rope: Tensor, kernels: Kernels, k: Tensor | None = None, v: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """K and V of some tokens, [tokens, dim]. They are written into `k` and `v`, if those are given."""
        keys = kernels.rms_rope(self.k(normed, kernels, out=k), self.norm_k.weight, rope)
        return keys, self.v(normed, kernels, out=v)

    def forward(self, normed: Rows, rows: slice, video: VideoKeys, run: Execution) -> Tensor:
        """The layer's output for one chunk, whose place among the tokens is `rows`."""
        kernels = run.kernels
        attend = video.attend
        rope = video.rope[rows]
        if self.to_gate_compress is not None and run.sparse is not None:
            attend = partial(attend, gate=self.split_heads(self.to_gate_compress(normed, kernels)))
        if self.proj_l is not None and run.sparse is not None:
            assert self.proj_l.bias is not None
            attend = partial(attend, projection=Projection(self.proj_l.weight.flatten(1), self.proj_l.bias))

        # One name holds the queries and then the result, so that each is freed as early as it can be.
        x = self.q(normed, kernels)
        if isinstance(attend, Fusing):  # the backend applies the norm and RoPE itself, and may write FP8
            x, scale, _ = attend.raw(self.split_heads(x), self.norm_q.weight, rope, self.o.takes.dtype)
        else:
            kernels.rms_rope(x, self.norm_q.weight, rope)
            x = attend(self.split_heads(x), rows.start)
            x = x.flatten(2)[0].contiguous()
            scale = None
        attended = kernels.quantise(x, self.o.takes) if scale is None else Rows(x, scale)
        del x
        out: Tensor = self.o(attended, kernels)
        return out


class TextKeys(NamedTuple):
    """The keys and values that cross-attention reads."""

    prompts: list[Context]  # the prompt's and, with NAG, the negative prompt's
    images: list[Context]  # of the CLIP tokens: one or none
    nag_scale: Tensor | None


class CrossAttention(MultiHead):
    """Attention from the video to the text, plus that to the CLIP tokens in models that take them.

    It is always exact: over so few keys, 8 bits would save nothing.
    """

    def __init__(self, weights: Weights, heads: int) -> None:
        super().__init__(weights, heads)
        self.takes_image = "k_img.weight" in weights
        if self.takes_image:
            self.k_img = Linear(within(weights, "k_img"))
            self.v_img = Linear(within(weights, "v_img"))
            self.norm_k_img = Affine(within(weights, "norm_k_img"))

    def project(self, state: Pass, kernels: Kernels) -> Tensor:
        """K and V of the text and then the image: [(K, V), rows, dim]. They are the same at every step."""
        text = state.text.flatten(0, 1)
        context = state.text.new_empty(context_shape(state.text, state.image))
        parts = [(text, context[:, : len(text)], self.k, self.norm_k, self.v)]
        if self.takes_image and state.image is not None:
            parts.append((state.image, context[:, len(text) :], self.k_img, self.norm_k_img, self.v_img))
        for tokens, (k, v), to_k, norm_k, to_v in parts:
            rows = kernels.quantise(tokens, to_k.takes)
            to_k(rows, kernels, out=k)
            kernels.rms_rope(k, norm_k.weight, None)
            to_v(rows, kernels, out=v)
        return context

    def prepare(self, state: Pass, kernels: Kernels) -> TextKeys:
        """Splits K and V by prompt and image. They are computed here unless `state.context` has them cached."""
        context = self.project(state, kernels) if state.context is None else state.context
        context = context.unflatten(2, (self.heads, -1))
        prompt_count, rows, _ = state.text.shape
        text_rows = prompt_count * rows
        padding = TEXT_ROWS + 1 - rows  # the last row represents this many identical padding rows
        prompts = [Context(k, v, repeats=padding) for k, v in context[:, :text_rows].split(rows, 1)]
        images = []
        if self.takes_image and state.image is not None:
            images.append(Context(*context[:, text_rows:]))
        return TextKeys(prompts, images, state.nag_scale)

    def forward(self, normed: Rows, text: TextKeys, kernels: Kernels) -> Tensor:
        """The layer's output for one chunk."""
        attended = self._attend(self.q(normed, kernels), text, kernels)
        out: Tensor = self.o(attended, kernels)
        return out

    def _attend(self, q: Tensor, text: TextKeys, kernels: Kernels) -> Rows:
        if text.nag_scale is None:
            return kernels.attend_contexts(q, self.norm_q.weight, text.prompts + text.images, self.o.takes)

        def attend_to(context: Context) -> Tensor:
            unquantised = kernels.attend_contexts(q, self.norm_q.weight, [context], Encoding(q.dtype))
            return self.split_heads(unquantised.data)

        positive, negative = text.prompts
        out = guide_attention(attend_to(positive), attend_to(negative), text.nag_scale)
        for image in text.images:
            out.add_(attend_to(image))
        return kernels.quantise(out.view(q.shape), self.o.takes)
