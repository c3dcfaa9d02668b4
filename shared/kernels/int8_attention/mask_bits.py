"""A boolean mask packed into bits, so that the attention loop reads one word for each thread and row.

A row has four words for each tile of keys. Word w holds keys 2w and 2w + 1 of every eight.
Those are the logits that one thread of the matrix unit receives, so no thread needs another's word.
"""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys

WORDS = tl.constexpr(4)


@triton.jit
def _bit_places(KEYS: tl.constexpr):
    """Each key's bit in its word, for a tile viewed as [rows, KEYS / 8, WORDS, 2]."""
    return 2 * tl.arange(0, KEYS // 8)[None, :, None, None] + tl.arange(0, 2)[None, None, None, :]


@triton.jit(
    do_not_specialize=["batch_stride", "head_stride", "row_stride", "key_stride", "heads", "tokens", "key_count"]
)
def pack(
    Mask, Lengths, Bits, batch_stride, head_stride, row_stride, key_stride, heads, tokens, key_count,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Packs some rows of one tile into `Bits` [batch, heads, tiles, tokens, WORDS]. Keys past a length are hidden."""
    row_groups = tl.cdiv(tokens, ROWS)
    batch_head = (tl.program_id(0) // row_groups).to(tl.int64)
    batch = batch_head // heads
    tile = tl.program_id(1)
    rows = (tl.program_id(0) % row_groups * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tile * KEYS + tl.arange(0, KEYS)).to(tl.int64)[None, :]
    if Lengths is not None:
        key_count = tl.minimum(tl.load(Lengths + batch), key_count)

    mask = Mask + batch * batch_stride + batch_head % heads * head_stride + rows * row_stride + columns * key_stride
    visible = tl.load(mask, (rows < tokens) & (columns < key_count), 0) != 0
    bits = visible.to(tl.int32).reshape(ROWS, KEYS // 8, WORDS, 2) << _bit_places(KEYS)
    out_rows = (batch_head * tl.num_programs(1) + tile) * tokens + rows
    tl.store(Bits + out_rows * WORDS + tl.arange(0, WORDS)[None, :], tl.sum(tl.sum(bits, 3), 1), rows < tokens)


@triton.jit
def unpack(Rows, KEYS: tl.constexpr):
    """One tile of the mask, as boolean [rows, KEYS]. `Rows` points to each row's first word."""
    words = tl.load(Rows[:, None] + tl.arange(0, WORDS)[None, :])
    visible = words[:, None, :, None] & (1 << _bit_places(KEYS)) != 0
    return visible.reshape(words.shape[0], KEYS)


settle_cache_keys(globals())
