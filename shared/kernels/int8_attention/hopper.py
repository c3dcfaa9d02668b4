"""The unmasked attention loop for Hopper, in Gluon, Triton's lower-level language.

One warp loads K and V for two groups of warps, which halves the traffic from the L2 cache. The groups drift apart, so
that one's matrix products run during the other's softmax. Heads are padded to 128 and tiles hold 128 keys.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import softmax

SIDE = gl.constexpr(128)  # of a tile: queries, keys and channels alike
GROUP_QUERIES = gl.constexpr(64)
STAGES = gl.constexpr(4)
REGISTERS = 168  # for each thread at launch; the loader then gives most of its share to the groups
FP8_ONE = gl.constexpr(0x38)  # as a byte, because the assembler miscompiles the conversion of a constant
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIDE.value, 32]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))

fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in older Tritons


def source(tiles: Tensor, rows: int) -> TensorDescriptor:
    """The descriptor with which the tensor memory accelerator (TMA) loads `rows` rows at a time."""
    width = tiles.shape[1]
    return TensorDescriptor.from_tensor(tiles, [rows, width], gl.NVMMASharedLayout(width, element_bitwidth=8, rank=2))


def sources(k: Tensor, k_scales: Tensor, v: Tensor) -> tuple[TensorDescriptor, Tensor, TensorDescriptor]:
    """The kernel's arguments for K, its scales and V."""
    return source(k, v.shape[1]), k_scales, source(v, k.shape[1])


@gluon.jit
def rings(STAGES: gl.constexpr, READERS: gl.constexpr):
    """Barriers that say when each stage is full and when it is empty again. The last full one is the queries'."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    mbarrier.init(full.index(STAGES), count=1)
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    hopper.fence_async_shared()
    return full, empty


@gluon.jit
def multiply(a, b, LAYOUT: gl.constexpr, onto=None):
    """Starts a @ b.T, perhaps onto a product that is still under way."""
    COLUMNS: gl.constexpr = b.shape[0]
    zeros = gl.zeros((GROUP_QUERIES, COLUMNS), gl.int32 if b.dtype == gl.int8 else gl.float32, LAYOUT)
    return hopper.warpgroup_mma(
        a, b.permute((1, 0)), zeros if onto is None else onto, use_acc=onto is not None, is_async=True
    )


@gluon.jit
def _load(Q, K, V, queries, keys, values, full, empty, first_query, first_tile, tiles):
    """The loading warp: fetches the queries, then each tile of K and V as a stage becomes empty."""
    asked = full.index(STAGES)
    mbarrier.expect(asked, SIDE * SIDE)
    for group in gl.static_range(2):
        fetch(Q, [first_query + group * GROUP_QUERIES, 0], asked, queries.index(group))
    for tile in range(tiles):
        stage = tile % STAGES
        row = (first_tile + tile) * SIDE
        mbarrier.wait(empty.index(stage), (tile // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(stage), 2 * SIDE * SIDE)
        fetch(K, [row, 0], full.index(stage), keys.index(stage))
        fetch(V, [row, 0], full.index(stage), values.index(stage))


@gluon.jit
def _attend(
    GROUP: gl.constexpr, buffers, QScales, KScales, stats, Out, Bound, Lse, place, WIDTH: gl.constexpr
):  # fmt: skip
    """A computing group of warps: takes its 64 queries through every tile, and stores the result."""
    ROWS: gl.constexpr = gl.SliceLayout(1, WIDE)
    queries, keys, values, counts, full, empty = buffers
    batch_head, first_row, heads, tokens, tiles = place
    rows = first_row + GROUP * GROUP_QUERIES + gl.arange(0, GROUP_QUERIES, ROWS)
    q = queries.index(GROUP)
    q_scale = gl.load(QScales + rows, rows < tokens, 0.0)
    k_scale = gl.load(KScales)
    total = gl.zeros((GROUP_QUERIES, SIDE), gl.float32, WIDE)
    weights = gl.zeros((GROUP_QUERIES, 8), gl.float32, SUMS)
    level = gl.full((GROUP_QUERIES,), softmax.NOTHING, gl.float32, ROWS)
    row_peak = level
    mbarrier.wait(full.index(STAGES), 0)
    mbarrier.wait(full.index(0), 0)
    logits = hopper.warpgroup_mma_wait(0, deps=[multiply(q, keys.index(0), WIDE)])

    for tile in range(tiles):
        stage = tile % STAGES
        ahead = gl.minimum(tile + 1, tiles - 1)
        step = q_scale * k_scale
        k_scale = gl.load(KScales + ahead)
        largest = gl.max(logits, 1).to(gl.float32)
        peak = largest * step
        level, row_peak, carry = softmax.advance(level, row_peak, peak)
        codes = softmax.in_stored_order(softmax.exponents(logits, largest, step, peak, level, True))
        p = softmax.decode(gl.convert_layout(codes, gl.DotOperandLayout(0, WIDE, 4)))
        mbarrier.wait(full.index(ahead % STAGES), ahead // STAGES & 1)
        partial = multiply(p, values.index(stage), WIDE)
        p = gl.convert_layout(p, gl.DotOperandLayout(0, SUMS, 4))
        sums = multiply(p, counts.index((ahead == tile).to(gl.int32)), SUMS)
        coming = multiply(q, keys.index(ahead % STAGES), WIDE)
        partial, sums = hopper.warpgroup_mma_wait(1, deps=[partial, sums])
        total = gl.fma(total, carry[:, None], partial)
        weights = gl.fma(weights, gl.convert_layout(carry, gl.SliceLayout(1, SUMS))[:, None], sums)
        mbarrier.arrive(empty.index(stage))
        logits = hopper.warpgroup_mma_wait(0, deps=[coming])

    weight = gl.convert_layout(gl.max(weights, 1), ROWS)
    channels = gl.arange(0, SIDE, gl.SliceLayout(0, WIDE))
    softmax.store(total, weight, stats, Out, Bound, batch_head, rows, channels[None, :], heads, tokens, WIDTH)
    if Lse is not None:
        softmax.add_lse(Lse, weight, level, batch_head, rows, tokens, True)


@gluon.jit
def _counts(in_last_tile, V):
    """What P is multiplied by to sum its rows: ones, and for the last tile zeros past the keys.

    Padding needs no other mask. Its values are zeros, and its logit is the mean, so it cannot outshine a row's peak.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    counts = gl.allocate_shared_memory(gl.float8e4nv, [2, 8, SIDE], V.layout)
    key = softmax.stored_key(gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT)))[None, :]
    ones = gl.full((8, SIDE), FP8_ONE, gl.uint8, LAYOUT)
    counts.index(0).store(ones.to(gl.float8e4nv, bitcast=True))
    counts.index(1).store((ones * (key < in_last_tile).to(gl.uint8)).to(gl.float8e4nv, bitcast=True))
    return counts


@gluon.jit(do_not_specialize=["heads", "tokens", "key_count", "group", "kv_batch_stride"])
def attention(
    Q, QScales, K, KScales, V, Stats, Out, Bound, Lse, heads, tokens, key_count, group, kv_batch_stride,
    WIDTH: gl.constexpr,
):  # fmt: skip
    """Attention for one head and 128 queries. It sets up shared memory, and gives each group of warps its job."""
    query_tiles = gl.cdiv(tokens, SIDE)
    tiles = gl.cdiv(key_count, SIDE)
    batch_head = gl.program_id(0) // query_tiles
    first_row = gl.program_id(0) % query_tiles * SIDE
    kv_head = batch_head // heads * kv_batch_stride + batch_head % heads // group
    first_query = batch_head * gl.cdiv(tokens, GROUP_QUERIES) * GROUP_QUERIES

    queries = gl.allocate_shared_memory(gl.int8, [2, GROUP_QUERIES, SIDE], Q.layout)
    keys = gl.allocate_shared_memory(gl.int8, [STAGES, SIDE, SIDE], K.layout)
    values = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, SIDE, SIDE], V.layout)
    counts = _counts(key_count - (tiles - 1) * SIDE, V)
    full, empty = rings(STAGES, 2)

    buffers = queries, keys, values, counts, full, empty
    place = batch_head, first_row, heads, tokens, tiles
    q_scales = QScales + first_query
    k_scales = KScales + kv_head * tiles
    stats = Stats + kv_head * 4 * SIDE
    gl.warp_specialize(
        [
            (_attend, (0, buffers, q_scales, k_scales, stats, Out, Bound, Lse, place, WIDTH)),
            (_attend, (1, buffers, q_scales, k_scales, stats, Out, Bound, Lse, place, WIDTH)),
            (_load, (Q, K, V, queries, keys, values, full, empty, first_query + first_row, kv_head * tiles, tiles)),
        ],
        [4, 1],
        [240, 24],
    )


settle_cache_keys(globals())
