"""VDN's hybrid attention: gated softmax attention within windows of frames, plus a linear branch for the rest."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.h3.attention import Attend, Attention, Layer, SparseLayer
from models.h3.config import EPSILON, TransformerConfig
from models.h3.sequence import Layout
from models.h3.vdn_files import NAMES, joined_shapes, stored_name
from models.h3.vdn_linear import Features, frame_states, inner_rows, read_out
from shared.attention.sparse.sparsity import Sparsity
from shared.attention.sparse.vdn import Vdn
from shared.attention.sparse.vdn_windows import CHUNK
from shared.execution import Chunk, Execution, Norm
from shared.kernels.plain import Encoding, Kernels, Rows
from shared.weights.linear import Linear, Weights, frozen, within
from shared.weights.mapping import map_as_stored


def map_branch(path: Path, config: TransformerConfig) -> dict[str, Tensor]:
    """The branch's tensors as our blocks name and shape them."""
    stored, shapes = map_as_stored(path), joined_shapes(config)
    return {
        f"{block}.{ours}": stored[stored_name(layer, theirs)].view(shapes[ours])
        for layer, block in enumerate(config.block_names())
        for theirs, ours in NAMES.items()
    }


class VdnWindows:
    """VDN's windows on a packed sequence: a `SparseMethod` whose keys are padded, and whose queries are not."""

    whole_queries = False

    def __init__(self, sparsity: Sparsity, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self._method = Vdn(sparsity, layout.grid, device, layout.video_rows.start)
        self.segments = self._method.segments
        self.tally = self._method.tally

    @property
    def cover_the_clip(self) -> bool:
        """Whether every window holds every frame, which leaves nothing to the linear branch."""
        return self.layout.grid[0] <= 2 * CHUNK

    def padded(self, x: Tensor) -> Tensor:
        """K or V in the order that `prepare` takes."""
        assert self._method.order is not None
        words = x.flatten(2)[0].view(torch.int64)  # which indexing moves faster than 2-byte numbers
        return words.index_select(0, self._method.order).view(x.dtype).view(1, -1, *x.shape[2:])

    def prepare(self, layer: int, k: Tensor, v: Tensor) -> Attend:
        attend_padded = self._method.prepare(k, v)

        def attend(q: Tensor, offset: int) -> Tensor:
            """Overwrites the queries. All of a segment's queries see the same keys, so any may stand at its start."""
            for rows, slot in self._pieces(offset, offset + q.shape[1]):
                q[:, rows] = attend_padded(q[:, rows], slot)
            return q

        return attend

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[slice, int]]:
        """A chunk's rows in each segment, counted from its own start, and that segment's first slot."""
        for segment in self.segments:
            first, end = max(segment.tokens.start, start), min(segment.tokens.stop, stop)
            if first < end:
                yield slice(first - start, end - start), segment.slots.start


class _Narrow(NamedTuple):
    """The small projections of every row."""

    softmax_gate: Tensor  # [rows, heads]
    beta: Tensor  # [rows, heads]
    decay_down: Tensor  # [rows, head width]
    gate_down: Tensor  # [rows, head width]


class HybridAttention(Attention):
    """A block's attention with VDN's weights beside its own. Without `VdnWindows`, it is the plain one."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.linear_out = Linear(within(weights, "linear_out"))
        self.vdn = nn.ParameterDict({name: frozen(tensor) for name, tensor in within(weights, "vdn").items()})

    def prepare(
        self, chunks: list[Chunk], norm: Norm, rope: Tensor, run: Execution, sparse: SparseLayer | None
    ) -> Layer:
        if not (sparse and isinstance(windows := sparse.method, VdnWindows)):
            return super().prepare(chunks, norm, rope, run, sparse)
        kernels, layout = run.kernels, windows.layout
        narrow = self._narrow(chunks, norm)
        k, v = self.project_all((self.k, self.v), chunks, norm, kernels)
        states = None if windows.cover_the_clip else self._states(k, v, narrow, windows, kernels)
        k = windows.padded(self.norm_and_rope(k, self.norm_k, rope, chunks, kernels))
        v = windows.padded(self.split_heads(v))
        attend = windows.prepare(sparse.layer, k, v)
        del k, v
        softmax_gate = (narrow.softmax_gate + self.vdn["softmax_gate_bias"]).sigmoid_().to(self.q.gives)
        inner = inner_rows(layout)

        def beyond_the_window(q: Tensor, first: int, states: Tensor) -> Tensor:
            """What the linear branch adds, from the raw queries of inner rows."""
            answers = read_out(self.split_heads(q)[0], states, first - inner.start, layout.frame_rows, kernels)
            up, bias = self.vdn["gate_up"][0].to(q.dtype), self.vdn["gate_bias"].to(q.dtype)
            gate = F.linear(narrow.gate_down[first : first + len(q)], up, bias)
            gated = kernels.gated_head_rms(answers.flatten(1), self.vdn["norm"], gate, self.linear_out.takes)
            added: Tensor = self.linear_out(gated, kernels)
            return added

        def layer(normed: Rows, rows: slice) -> Tensor:
            q = self.q(normed, kernels)
            own = slice(max(inner.start - rows.start, 0), min(max(inner.stop - rows.start, 0), len(q)))
            added = None
            if states is not None and own.start < own.stop:
                added = beyond_the_window(q[own], rows.start + own.start, states)
            q = self.split_heads(kernels.head_rms_rope(q, self.norm_q.weight, rope[rows], EPSILON))
            out = self.output(attend(q, rows.start).mul_(softmax_gate[rows, :, None]), kernels)
            if added is not None:
                out[own] += added
            return out

        return layer

    def _narrow(self, chunks: list[Chunk], norm: Norm) -> _Narrow:
        """They take their input in 16 bits, since an error in a decay grows from frame to frame."""
        dtype = self.q.gives
        matrices = [self.vdn[name][0] for name in _Narrow._fields]
        joined = torch.cat(matrices).to(dtype)
        unrounded = norm._replace(encoding=Encoding(dtype))
        projected = torch.cat([F.linear(chunk.norm(unrounded).data, joined) for chunk in chunks])
        return _Narrow(*projected.split([len(matrix) for matrix in matrices], 1))

    def _states(self, k: Tensor, v: Tensor, narrow: _Narrow, windows: VdnWindows, kernels: Kernels) -> Tensor:
        layout, weights = windows.layout, dict(self.vdn.items())
        means = narrow.decay_down[inner_rows(layout)].unflatten(0, (-1, layout.frame_rows)).mean(1, dtype=torch.float32)
        steps = F.softplus(F.linear(means, weights["decay_up"][0], weights["decay_bias"]))
        log_decay = -weights["decay_log_rate"].exp()[:, None] * self.split_heads(steps)[0]
        features = Features(self.split_heads(k)[0], self.split_heads(v)[0], narrow.beta.sigmoid().contiguous())
        return frame_states(features, log_decay, weights, layout, windows.segments, kernels)
