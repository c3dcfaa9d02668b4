"""The block-sparse attention loop for Hopper: a warp follows the list and loads, while a group of warps computes.

A query block's entries are its listed blocks and then, if there are any, the tiles of means. They go two at a time.
Two programs fit on a multiprocessor, and fill each other's gaps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import scheme, softmax
from shared.kernels.int8_attention.hopper import FP8_ONE, SIDE, SUMS, WIDE, fetch, multiply, rings

BLOCK = gl.constexpr(scheme.BLOCK)
HALF = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, scheme.BLOCK, 32]))
BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
STAGES = gl.constexpr(3)
REGISTERS = 128


@gluon.jit
def _tile(entry, route):
    """Whether an entry is a tile of means, and its number among those or among the blocks."""
    Listed, listed, entries, first_block, first_means = route
    is_means = (entry >= listed) & (entry < entries)
    block = gl.load(Listed + entry, entry < listed, 0)
    return is_means, gl.where(is_means, first_means + entry - listed, first_block + block)


@gluon.jit
def _load(Q, K, V, MeanK, MeanV, queries, keys, values, full, empty, route, pairs):
    """The loading warp: fetches the queries, then each pair of entries as a stage becomes empty."""
    mbarrier.expect(full.index(STAGES), BLOCK * SIDE)
    fetch(Q, [gl.program_id(0) * BLOCK, 0], full.index(STAGES), queries)
    for pair in range(pairs):
        stage = pair % STAGES
        tiles = _tile(2 * pair, route), _tile(2 * pair + 1, route)
        mbarrier.wait(empty.index(stage), (pair // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(stage), 4 * BLOCK * SIDE)
        for half in gl.static_range(2):
            is_means, tile = tiles[half]
            slot = 2 * stage + half
            at = full.index(stage)
            fetch(K, [tile * BLOCK, 0], at, keys.index(slot), pred=~is_means)
            fetch(V, [tile * SIDE, 0], at, values.index(slot), pred=~is_means)
            if MeanK is not None:
                fetch(MeanK, [tile * BLOCK, 0], at, keys.index(slot), pred=is_means)
                fetch(MeanV, [tile * SIDE, 0], at, values.index(slot), pred=is_means)


@gluon.jit
def _look_up(entry, route, tables):
    """An entry's scale, and each key's block size and choice. It only loads, so it can run a pair ahead."""
    KScales, MeanKScales, Sizes, Chosen, blocks = tables
    listed = route[1]
    first_block = route[3]
    first_means = route[4]
    is_means, tile = _tile(entry, route)
    block = gl.where(is_means, (tile - first_means) * BLOCK + gl.arange(0, BLOCK, BY_THREAD), tile - first_block)
    size = gl.load(Sizes + block, (entry < listed) | is_means & (block < blocks), 0)
    Scales = KScales if MeanKScales is None else gl.where(is_means, MeanKScales, KScales)
    return gl.load(Scales + tile), size, gl.load(Chosen + block, is_means & (block < blocks), 0)


@gluon.jit
def _weighed(logits, q_scale, is_listed, looked_up):
    """An entry's base-2 logits, plus log2 of how many keys each column represents.

    The count is 0 for padding or a chosen block's mean, 1 for a real key, and the block's size for any other mean.
    """
    scale, size, chosen = looked_up
    count = gl.where(is_listed, (gl.arange(0, BLOCK, BY_THREAD) < size).to(gl.int32), gl.where(chosen == 0, size, 0))
    bias = gl.convert_layout(gl.log2(count.to(gl.float32)), gl.SliceLayout(0, HALF))
    return logits.to(gl.float32) * (q_scale * scale)[:, None] + bias[None, :]


@gluon.jit
def _score(buffers, stage):
    """Starts the products of the queries with both key tiles of a stage."""
    queries = buffers[0]
    keys = buffers[1]
    return multiply(queries, keys.index(2 * stage), HALF), multiply(queries, keys.index(2 * stage + 1), HALF)


@gluon.jit
def _absorb(total, weights, carry, codes_1, codes_2, buffers, pair, pairs):
    """Adds a pair to the sums, and returns those with the next pair's logits."""
    values, ones, full, empty = buffers[2:]
    stage = pair % STAGES
    ahead = gl.minimum(pair + 1, pairs - 1)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, WIDE, 4)
    p_1 = softmax.decode(gl.convert_layout(softmax.in_stored_order(codes_1), OPERAND))
    p_2 = softmax.decode(gl.convert_layout(softmax.in_stored_order(codes_2), OPERAND))
    mbarrier.wait(full.index(ahead % STAGES), ahead // STAGES & 1)
    partial = multiply(p_2, values.index(2 * stage + 1), WIDE, multiply(p_1, values.index(2 * stage), WIDE))
    p_1 = gl.convert_layout(p_1, gl.DotOperandLayout(0, SUMS, 4))
    p_2 = gl.convert_layout(p_2, gl.DotOperandLayout(0, SUMS, 4))
    sums = multiply(p_2, ones, SUMS, multiply(p_1, ones, SUMS))
    coming_1, coming_2 = _score(buffers, ahead % STAGES)
    partial, sums = hopper.warpgroup_mma_wait(2, deps=[partial, sums])
    mbarrier.arrive(empty.index(stage))
    total = gl.fma(total, gl.convert_layout(carry, gl.SliceLayout(1, WIDE))[:, None], partial)
    weights = gl.fma(weights, gl.convert_layout(carry, gl.SliceLayout(1, SUMS))[:, None], sums)
    logits_1, logits_2 = hopper.warpgroup_mma_wait(0, deps=[coming_1, coming_2])
    return total, weights, logits_1, logits_2


@gluon.jit
def _attend(buffers, QScales, route, tables, whole_pairs, pairs, Stats, Out, heads, tokens, WIDTH: gl.constexpr):
    """The computing warps: first the pairs of whole blocks, then the partial blocks and the means."""
    ROWS: gl.constexpr = gl.SliceLayout(1, HALF)
    KScales = tables[0]
    full = buffers[4]
    q_scale = gl.load(QScales + gl.program_id(0).to(gl.int64) * BLOCK + gl.arange(0, BLOCK, ROWS))
    total = gl.zeros((BLOCK, SIDE), gl.float32, WIDE)
    weights = gl.zeros((BLOCK, 8), gl.float32, SUMS)
    level = gl.full((BLOCK,), softmax.NOTHING, gl.float32, ROWS)
    row_peak = level
    scale_1 = _whole_scale(KScales, 0, route)
    scale_2 = _whole_scale(KScales, 1, route)
    mbarrier.wait(full.index(STAGES), 0)
    mbarrier.wait(full.index(0), 0)
    coming_1, coming_2 = _score(buffers, 0)
    logits_1, logits_2 = hopper.warpgroup_mma_wait(0, deps=[coming_1, coming_2])

    for pair in range(whole_pairs):
        step_1 = q_scale * scale_1
        step_2 = q_scale * scale_2
        scale_1 = _whole_scale(KScales, 2 * pair + 2, route)
        scale_2 = _whole_scale(KScales, 2 * pair + 3, route)
        largest_1 = gl.max(logits_1, 1).to(gl.float32)
        largest_2 = gl.max(logits_2, 1).to(gl.float32)
        peak_1 = largest_1 * step_1
        peak_2 = largest_2 * step_2
        level, row_peak, carry = softmax.advance(level, row_peak, softmax.higher(peak_1, peak_2))
        codes_1 = softmax.exponents(logits_1, largest_1, step_1, peak_1, level, True)
        codes_2 = softmax.exponents(logits_2, largest_2, step_2, peak_2, level, True)
        total, weights, logits_1, logits_2 = _absorb(total, weights, carry, codes_1, codes_2, buffers, pair, pairs)
    one = _look_up(2 * whole_pairs, route, tables)
    two = _look_up(2 * whole_pairs + 1, route, tables)
    for pair in range(whole_pairs, pairs):
        x_1 = _weighed(logits_1, q_scale, 2 * pair < route[1], one)
        x_2 = _weighed(logits_2, q_scale, 2 * pair + 1 < route[1], two)
        one = _look_up(2 * pair + 2, route, tables)
        two = _look_up(2 * pair + 3, route, tables)
        level, row_peak, carry = softmax.advance(level, row_peak, gl.max(softmax.higher(x_1, x_2), 1))
        codes_1 = (x_1 - level[:, None]) * softmax.CODES_PER_OCTAVE + softmax.PEAK_CODE
        codes_2 = (x_2 - level[:, None]) * softmax.CODES_PER_OCTAVE + softmax.PEAK_CODE
        total, weights, logits_1, logits_2 = _absorb(total, weights, carry, codes_1, codes_2, buffers, pair, pairs)

    weight = gl.convert_layout(gl.max(weights, 1), gl.SliceLayout(1, WIDE))
    batch_head = gl.program_id(0) // gl.cdiv(tokens, BLOCK)
    rows = gl.program_id(0) % gl.cdiv(tokens, BLOCK) * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, WIDE))
    stats = Stats + batch_head * 4 * SIDE
    channels = gl.arange(0, SIDE, gl.SliceLayout(0, WIDE))[None, :]
    softmax.store(total, weight, stats, Out, None, batch_head, rows, channels, heads, tokens, WIDTH)


@gluon.jit
def _whole_scale(KScales, entry, route):
    """The scale of K in a listed block."""
    Listed = route[0]
    listed = route[1]
    first_block = route[3]
    return gl.load(KScales + first_block + gl.load(Listed + entry, entry < listed, 0))


@gluon.jit(do_not_specialize=["heads", "tokens", "blocks", "choice_rows"])
def block_attention(
    Q, QScales, K, KScales, V, Stats, Lists, Sizes, Chosen, MeanK, MeanKScales, MeanV, Out,
    heads, tokens, blocks, choice_rows, WIDTH: gl.constexpr,
):  # fmt: skip
    """Attention for one head and one block of queries. It sets up shared memory, and starts both jobs."""
    batch_head = gl.program_id(0) // gl.cdiv(tokens, BLOCK)
    choice = (gl.program_id(0) % choice_rows).to(gl.int64)
    Listed = Lists + choice * (blocks + 2) + 2
    mean_tiles = gl.cdiv(blocks, BLOCK)
    whole_pairs = gl.load(Listed - 2).to(gl.int32) // 2
    listed = gl.load(Listed - 1).to(gl.int32)
    entries = listed if MeanK is None else listed + mean_tiles
    # All that is needed to find an entry's tile.
    route = Listed, listed, entries, batch_head * blocks, batch_head * mean_tiles
    pairs = gl.maximum(gl.cdiv(entries, 2), 1)

    queries = gl.allocate_shared_memory(gl.int8, [BLOCK, SIDE], Q.layout)
    keys = gl.allocate_shared_memory(gl.int8, [2 * STAGES, BLOCK, SIDE], K.layout)
    values = gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, SIDE, BLOCK], V.layout)
    one = gl.full((8, BLOCK), FP8_ONE, gl.uint8, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(gl.float8e4nv, [8, BLOCK], V.layout, one.to(gl.float8e4nv, bitcast=True))
    full, empty = rings(STAGES, 1)
    buffers = queries, keys, values, ones, full, empty
    tables = KScales, MeanKScales, Sizes, Chosen + choice * blocks, blocks
    gl.warp_specialize(
        [
            (_attend, (buffers, QScales, route, tables, whole_pairs, pairs, Stats, Out, heads, tokens, WIDTH)),
            (_load, (Q, K, V, MeanK, MeanV, queries, keys, values, full, empty, route, pairs)),
        ],
        [1],
        [24],
    )


settle_cache_keys(globals())
