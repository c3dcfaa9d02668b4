"""Cuts a call into pieces that a backend can take: by sequence, then by chunks of queries."""

from collections.abc import Iterable, Iterator
from math import inf

import torch
from torch import Tensor

from shared.attention.backend import Attended, Options
from shared.attention.masks import band, part_of
from shared.attention.router import Attention

MASK_ELEMENTS = 2**25  # the most elements of a mask to build at a time
FEWEST_ROWS = 64  # queries in a chunk
MOST_BANDED_ROWS = 1024  # queries in a chunk of a causal or windowed call, which then skips the keys out of reach
ALL = slice(None)

Piece = tuple[slice, slice, Attended]  # which sequences, which queries, and their result


def attend(attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Attended:
    """Attention for sequences without padding: in one piece if possible, else in chunks with an explicit mask."""
    if not (q.numel() and k.numel()):
        return joined(q, options, [])
    if options.mask is None and options.bias is None:
        if not (options.causal or options.window):
            return _in_one_piece(attention, q, k, v, options)
        backend = attention.chosen(q.device)
        if options.causal and ("causal" in backend.features or "mask" not in backend.features):
            return _causal(attention, q, k, v, options)
        if q.shape[1] == k.shape[1] and not backend.cannot_take(k, options):
            return _in_one_piece(attention, q, k, v, options)
    return joined(q, options, _masked_chunks(attention, q, k, v, options))


def attend_within(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: Options, q_lens: list[int], k_lens: list[int]
) -> Attended:
    """Attention for padded sequences. The padding is sliced away, or left to a kernel that never reads it."""
    same_lengths = len(set(zip(q_lens, k_lens, strict=True))) == 1
    if not same_lengths and q.numel() and k.numel() and min(q_lens) == q.shape[1]:
        plain = options.mask is None and options.bias is None and not (options.causal or options.window)
        backend = attention.chosen(q.device)
        if plain and "k_lens" in backend.features and not backend.cannot_take(k, options):
            lengths = torch.tensor(k_lens, dtype=torch.int32, device=q.device)
            return _in_one_piece(attention, q, k, v, options._replace(k_lens=lengths))

    def piece(batch: slice) -> Piece:
        rows, columns = slice(q_lens[batch.start]), slice(k_lens[batch.start])
        part = part_of(options, batch, rows, columns)
        return batch, rows, attend(attention, q[batch, rows], k[batch, columns], v[batch, columns], part)

    batches = [slice(0, len(q))] if same_lengths else [slice(i, i + 1) for i in range(len(q))]
    return joined(q, options, map(piece, batches))


def joined(q: Tensor, options: Options, pieces: Iterable[Piece]) -> Attended:
    """Assembles the pieces into one result. Queries in no piece saw no key: their output is 0 and their LSE -inf."""
    out = q.new_zeros(q.shape)
    lse = None
    if options.lse:
        lse = q.new_full((len(q), q.shape[2], q.shape[1]), -inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for batch, rows, (piece, piece_lse) in pieces:
        out[batch, rows] = piece
        if lse is not None and piece_lse is not None:
            lse[batch, :, rows] = piece_lse
    return out, lse


def _in_one_piece(attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Attended:
    heads_per_key_head = q.shape[2] // k.shape[2]
    return attention.route(k, v, options, heads_per_key_head)(q, 0)


def _causal(attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Attended:
    """Causal attention for any numbers of queries and keys.

    Kernels agree on what causal means only when the two are equal. So that square runs as a causal call, and any
    queries after it, which see every key, as a plain one.
    """
    side = min(q.shape[1], k.shape[1])
    square = _in_one_piece(attention, q[:, :side], k[:, :side], v[:, :side], options)
    if side == q.shape[1]:
        return square
    rest = _in_one_piece(attention, q[:, side:], k, v, options._replace(causal=False))
    return joined(q, options, [(ALL, slice(side), square), (ALL, slice(side, None), rest)])


def _masked_chunks(attention: Attention, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Iterator[Piece]:
    """Runs the queries in chunks, each with one mask that combines the window, the given mask and the bias's -inf."""
    queries, keys = q.shape[1], k.shape[1]
    banded = options.causal or options.window is not None
    left, right = options.window or (queries, 0 if options.causal else keys)
    step = _queries_per_chunk(options, queries, keys, banded)
    for start in range(0, min(queries, keys + left), step):
        rows = slice(start, min(start + step, queries))
        columns = slice(max(start - left, 0), min(rows.stop + right, keys))
        part = part_of(options, ALL, rows, columns)
        mask = band(rows, columns, left, right, q.device) if banded else None
        for other in (part.mask, None if part.bias is None else part.bias != -inf):
            if other is not None:
                mask = other if mask is None else mask & other
        assert mask is not None
        part = part._replace(mask=mask, causal=False, window=None)
        out, lse = _in_one_piece(attention, q[:, rows], k[:, columns], v[:, columns], part)
        sees_a_key = mask.any(3)
        out = out.where(sees_a_key.transpose(1, 2)[..., None], 0)
        if lse is not None:
            lse = lse.where(sees_a_key, -inf)
        yield ALL, rows, (out, lse)


def _queries_per_chunk(options: Options, queries: int, keys: int, banded: bool) -> int:
    """How many queries fit a mask of `MASK_ELEMENTS`. A mask that is the same for all queries needs no chunks."""
    shapes = [x.shape for x in (options.mask, options.bias) if x is not None]
    batch, heads, rows = (max((shape[axis] for shape in shapes), default=1) for axis in range(3))
    fitting = max(MASK_ELEMENTS // (batch * heads * keys), FEWEST_ROWS)
    if banded:
        return min(fitting, MOST_BANDED_ROWS)
    return fitting if rows > 1 else queries
