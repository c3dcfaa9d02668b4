"""The block operations of `plain`, each as one kernel launch. Every tensor must be contiguous."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from shared.kernels import context, linears, rowwise
from shared.kernels.plain import FP8, LARGEST, Context, Encoding, Kernels, LowRank, Rows
from shared.kernels.target import AMPERE, Capability, MatmulShape, matmul_shapes, target_capability
from shared.kernels.unpack.comfy_twin import ComfyMatrix
from shared.kernels.unpack.kernel import unpack


def _row_launch(x: Tensor) -> dict[str, int]:
    """The launch options of a kernel in which one program handles one row."""
    block = triton.next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 2048, 1), 16)}


def _rows_like(x: Tensor, encoding: Encoding) -> Rows:
    """Uninitialised `Rows` of the shape of `x`."""
    scale = x.new_empty(len(x), 1, dtype=torch.float32) if encoding.dtype in LARGEST else None
    return Rows(torch.empty_like(x, dtype=encoding.dtype), scale, encoding.rotation)


def _group_stride(table: Tensor | None) -> int:
    """The distance between a table's rows, or 0 if one row serves every token."""
    return 0 if table is None or len(table) == 1 else table.shape[1]


class FusedKernels(Kernels):
    """`Kernels` in Triton. With a `capability`, they are chosen for that card, not the one with the tensors."""

    def __init__(self, matmul_shape: MatmulShape | None = None, capability: Capability | None = None) -> None:
        self._matmul_shape = matmul_shape
        self._capability = capability

    def add(self, x: Tensor, branch: Tensor, gate: Tensor | None, groups: Tensor | None) -> None:
        stride = _group_stride(gate)
        launch = {"RMS_EPSILON": None, **_row_launch(x)}
        rowwise.add_norm[(len(x),)](x, branch, gate, None, None, groups, None, None, 1, stride, 0, **launch)

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: Tensor | None,
        encoding: Encoding,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
        rms_epsilon: float | None = None,
    ) -> Rows:
        out = _rows_like(x, encoding)
        strides = _group_stride(gate), _group_stride(weight)
        rowwise.add_norm[(len(x),)](
            x, branch, gate, weight, bias, groups, *out, *strides, RMS_EPSILON=rms_epsilon, **_row_launch(x)
        )
        return out

    def rms_rope(self, x: Tensor, weight: Tensor, rope: Tensor | None) -> Tensor:
        rowwise.rms_rope[(len(x),)](x, weight, rope, HEAD=0 if rope is None else 2 * rope.shape[1], **_row_launch(x))
        return x

    def head_rms_rope(self, x: Tensor, weight: Tensor, rope: Tensor, epsilon: float) -> Tensor:
        head, pairs = len(weight), rope.shape[1]
        heads = x.shape[1] // head
        blocks = (triton.next_power_of_2(max(size, 1)) for size in (heads, pairs, head - 2 * pairs))
        rowwise.head_rms_rope[(len(x),)](x, weight, rope, epsilon, heads, head, pairs, *blocks, num_warps=8)
        return x

    def attend_contexts(self, q: Tensor, weight: Tensor, contexts: Sequence[Context], encoding: Encoding) -> Rows:
        _, heads, width = contexts[0].k.shape
        if width > context.WIDEST or not self._triton_multiplies(q):
            return super().attend_contexts(q, weight, contexts, encoding)
        inverse_rms = q.new_empty(len(q), dtype=torch.float32)
        rowwise.inverse_rms[(len(q),)](q, inverse_rms, **_row_launch(q))
        writes_fp8 = encoding.dtype == FP8
        out = _rows_like(q, encoding if writes_fp8 else Encoding(q.dtype))
        peaks = tuple(torch.linalg.vector_norm(v, math.inf) for _, v, _ in contexts) if writes_fp8 else None
        # The weight of Q's norm goes into the few keys, so the kernel only has to scale each query.
        gain = weight.view(heads, width)
        weighted = [Context(torch.mul(k, gain, out=torch.empty_like(k)), v, repeats) for k, v, repeats in contexts]
        k, v, repeats = weighted[0]
        other_k, other_v, other_repeats = weighted[-1]
        other = (other_k, other_v) if len(contexts) > 1 else (None, None)
        context.attend[(heads * triton.cdiv(len(q), context.LAUNCH["QUERIES"]),)](
            q, inverse_rms, k, v, len(k), math.log2(repeats),
            *other, len(other_k), math.log2(other_repeats),
            peaks, out.data, out.scale, len(q), heads, width, max(triton.next_power_of_2(width), 16), **context.LAUNCH,
        )  # fmt: skip
        return out if writes_fp8 else self.quantise(out.data, encoding)

    def quantise(self, x: Tensor, encoding: Encoding) -> Rows:
        return self._activate(x, encoding, gelu=False) if encoding.dtype in LARGEST else Rows(x.to(encoding.dtype))

    def gelu(self, x: Tensor, encoding: Encoding) -> Rows:
        return self._activate(x, encoding, gelu=True)

    def swiglu(self, gate: Tensor, value: Tensor, encoding: Encoding) -> Rows:
        out = _rows_like(gate, encoding)
        rowwise.swiglu[(len(gate),)](gate, value, *out, **_row_launch(gate))
        return out

    def silu_heads(self, x: Tensor, unit: bool, taps: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
        frames, rows, heads, width = x.shape
        out = x.new_empty(frames, heads, rows, width)
        reach = 0 if taps is None else len(taps) // 2
        at_once = 16
        # Frames run fastest, so that a tile's neighbours in time are read while the cache still has them.
        rowwise.silu_heads[(frames * heads * triton.cdiv(rows, at_once),)](
            x, taps, gains, out, frames, rows, heads, unit, reach, width, triton.next_power_of_2(width), at_once
        )
        return out

    def gated_head_rms(self, x: Tensor, weight: Tensor, gate: Tensor, encoding: Encoding) -> Rows:
        if len(weight).bit_count() != 1:
            return super().gated_head_rms(x, weight, gate, encoding)
        out = _rows_like(x, encoding)
        rowwise.gated_head_rms[(len(x),)](x, weight, gate, *out, len(weight), **_row_launch(x))
        return out

    def scaled_matmul(
        self, x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, lora: LowRank | None = None
    ) -> Tensor:
        capability = self._capability_of(out)
        if capability < AMPERE:
            linears.with_int_mm(x, weight, bias, out)
        elif x.data.dtype == FP8 and linears.scaled_mm_is_sound(capability, weight):
            linears.with_scaled_mm(x, weight, bias, out)
        else:
            shape = self._matmul_shape or matmul_shapes(capability)[0]
            if self._triton_multiplies(out):
                linears.with_triton(x, weight, bias, out, lora, shape)  # adds the LoRA's branch too
                return out
            linears.with_triton(x, weight, bias, out, None, shape)
        if lora is not None:
            self.add_low_rank(out, *lora)
        return out

    def add_low_rank(self, out: Tensor, narrow: Tensor, up: Tensor) -> None:
        if self._triton_multiplies(out):
            linears.add_low_rank(out, LowRank(narrow, up))
        else:
            super().add_low_rank(out, narrow, up)

    def sum_rms_silu(self, terms: Sequence[Tensor], bias: Tensor, weight: Tensor | None, keep: bool) -> Tensor:
        first = terms[0]
        width = len(bias)
        norm = weight is not None
        if not (keep and norm):
            out = first
        elif len(terms) > 2:
            out = terms[1]  # the first keeps the sum, and the last may be a residual that is needed again
        else:
            out = torch.empty_like(first)
        rows = first.numel() // width
        block = triton.next_power_of_2(width)
        at_once = max(2048 // block, 1)
        four = (*terms, first, first, first)[:4]  # the kernel always takes four, and ignores the spare ones
        rowwise.sum_rms_silu[(triton.cdiv(rows, at_once),)](
            four, bias, weight if norm else bias, out, rows, len(terms), int(keep), int(norm), width, block, at_once
        )
        return out

    def unpack(self, packed: Tensor | ComfyMatrix, dtype: torch.dtype) -> Tensor:
        return unpack(packed, dtype)

    def _activate(self, x: Tensor, encoding: Encoding, gelu: bool) -> Rows:
        out = _rows_like(x, encoding)
        rowwise.activate[(len(x),)](x, *out, gelu, **_row_launch(x))
        return out

    def _capability_of(self, x: Tensor) -> Capability:
        return self._capability or target_capability(torch.cuda.get_device_capability(x.device))

    def _triton_multiplies(self, x: Tensor) -> bool:
        """Whether Triton's matrix product suits `x`. It would round fp32, and lacks RTX 20's matrix unit."""
        return x.itemsize == 2 and self._capability_of(x) >= AMPERE
