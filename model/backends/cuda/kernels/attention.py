"""Flash attention over the paged cache, for prompts and decoding alike. store.py has the cache's layout.

It is always split-KV: runs of keys are dealt out to NUM_SPLITS partial softmaxes by their position, and those are
merged in order. So the bits are the same whether one program computes all the splits, or each has its own.
"""

import triton
import triton.language as tl

from .functions import BLOCK_SIZE, Tensor, block_of, tanh

NUM_SPLITS = tl.constexpr(8)
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)

# In memory, a query's partial softmax is its mixed values, PADDED wide, and then a tail with two numbers.
PARTIAL_TAIL = tl.constexpr(16)
PEAK_IN_TAIL = tl.constexpr(0)
TOTAL_IN_TAIL = tl.constexpr(1)


@triton.jit(do_not_specialize=["num_rows", "window"])
def attend(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,  # this layer's part of block 0
    partials: Tensor,  # if given, the third axis is the split, and the last program to finish merges them
    arrivals: Tensor,  # [row, key-value head]: how many have finished
    position_bias: Tensor,  # [head, BIAS_STRIDE], or None
    input_lengths: Tensor,  # or None if the model has no encoder
    positions: Tensor,
    table_starts: Tensor,
    block_tables: Tensor,
    num_rows: int,
    window: int,
    scale: float,
    SOFT_CAP: tl.constexpr,  # or None
    OVER_INPUT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    QUERIES_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A tile's queries are a few neighbouring rows of one sequence, times the heads that share a key-value head."""
    TILE_ROWS: tl.constexpr = TILE_QUERIES // GROUP_SIZE
    first_row = tl.program_id(0)
    kv_head = tl.program_id(1)
    first_position = tl.load(positions + first_row)
    table_start = tl.load(table_starts + first_row)
    starts_sequence = tl.load(table_starts + first_row - 1, first_row > 0, -1) != table_start
    starts_tile = (first_position % TILE_ROWS == 0) | starts_sequence  # else an earlier row's tile has this one
    if (first_position < 0) | ~starts_tile:
        return

    tile = tl.arange(0, TILE_QUERIES)
    row_offsets = tile // GROUP_SIZE
    rows = first_row + row_offsets
    heads = kv_head * GROUP_SIZE + tile % GROUP_SIZE
    own_positions = first_position + row_offsets
    is_live = (row_offsets < TILE_ROWS - first_position % TILE_ROWS) & (rows < num_rows)
    is_live &= (tl.load(table_starts + rows, is_live, -1) == table_start) & (
        tl.load(positions + rows, is_live, -1) >= 0
    )

    # The keys that each query sees.
    input_length = 0 if input_lengths is None else tl.load(input_lengths + first_row)
    if OVER_INPUT:
        begins = tl.zeros_like(tile)
        ends = begins + input_length
    else:
        ends = own_positions + 1
        begins = tl.maximum(ends - window, input_length)
    tile_begin = tl.min(begins)
    tile_end = tl.max(tl.where(is_live, ends, 0))
    if position_bias is not None:  # so that a key's position indexes it
        position_bias += (heads * BIAS_STRIDE + BIAS_STRIDE // 2 - tl.where(is_live, own_positions, 0))[:, None]

    channels = tl.arange(0, PADDED)[None, :]
    inside = is_live[:, None] & (channels < HEAD_SIZE)
    query_places = (rows * QUERIES_STRIDE + heads * HEAD_SIZE)[:, None] + channels
    tile_queries = tl.load(queries + query_places, inside, 0.0).to(cache.dtype.element_ty)
    out += (rows * OUT_STRIDE + heads * HEAD_SIZE)[:, None] + channels
    cache += kv_head * BLOCK_SIZE * HEAD_SIZE + channels

    num_splits = tl.minimum(tl.cdiv(tile_end, TILE_KEYS), NUM_SPLITS)
    if partials is None:
        first_split = 0
        end_split = num_splits
    else:
        first_split = tl.program_id(2)
        end_split = first_split + 1
        if first_split >= num_splits:
            return
        RECORD: tl.constexpr = PADDED + PARTIAL_TAIL
        partials += ((first_row * KV_HEADS + kv_head) * NUM_SPLITS * TILE_QUERIES + tile) * RECORD
        arrivals += first_row * KV_HEADS + kv_head

    peak = tl.full((TILE_QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    mixed = tl.zeros((TILE_QUERIES, PADDED), tl.float32)
    for split in range(first_split, end_split):
        split_peak, split_total, split_mixed = attend_to_split(
            queries=tile_queries,
            cache=cache,
            block_table=block_tables + table_start,
            split=split,
            tile_begin=tile_begin,
            tile_end=tile_end,
            begins=begins,
            ends=ends,
            position_bias=position_bias,
            scale=scale,
            SOFT_CAP=SOFT_CAP,
            BLOCK_STRIDE=BLOCK_STRIDE,
            KV_HEADS=KV_HEADS,
            HEAD_SIZE=HEAD_SIZE,
            TILE_KEYS=TILE_KEYS,
        )
        if partials is None:
            peak, total, mixed = merge(peak, total, mixed, split_peak, split_total, split_mixed)
        else:
            own = partials + split * TILE_QUERIES * RECORD
            tl.store(own[:, None] + channels, split_mixed, inside)
            tl.store(own + PADDED + PEAK_IN_TAIL, split_peak)
            tl.store(own + PADDED + TOTAL_IN_TAIL, split_total)

    if partials is not None:
        tl.debug_barrier()  # every thread's stores come before the count
        if tl.atomic_add(arrivals, 1) != num_splits - 1:
            return
        tl.store(arrivals, 0)
        for finished in range(num_splits):
            record = partials + finished * TILE_QUERIES * RECORD
            stored_mixed = tl.load(record[:, None] + channels, inside, 0.0, cache_modifier=".cg")
            stored_peak = tl.load(record + PADDED + PEAK_IN_TAIL, cache_modifier=".cg")
            stored_total = tl.load(record + PADDED + TOTAL_IN_TAIL, cache_modifier=".cg")
            peak, total, mixed = merge(peak, total, mixed, stored_peak, stored_total, stored_mixed)
    tl.store(out, mixed / total[:, None], inside)


@triton.jit
def attend_to_split(
    queries: Tensor,
    cache: Tensor,  # [1, PADDED] pointers, to this head's first key in block 0
    block_table: Tensor,
    split: Tensor,
    tile_begin: Tensor,
    tile_end: Tensor,
    begins: Tensor,
    ends: Tensor,
    position_bias: Tensor,
    scale: Tensor,
    SOFT_CAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> Tensor:
    """A partial softmax, in base 2, over one split's keys. Keys that a query cannot see change none of its bits."""
    peak = tl.full(ends.shape, LOWEST, tl.float32)
    total = tl.zeros(ends.shape, tl.float32)
    mixed = tl.zeros(queries.shape, tl.float32)
    in_head = tl.arange(0, queries.shape[1])[None, :] < HEAD_SIZE
    ROUND: tl.constexpr = NUM_SPLITS * TILE_KEYS  # keys, in which each split has one run
    for start in range(tile_begin // ROUND * ROUND + split * TILE_KEYS, tile_end, ROUND):
        positions = start + tl.arange(0, TILE_KEYS)
        is_stored = (positions >= tile_begin) & (positions < tile_end)  # other slots may hold NaN
        blocks = block_of(block_table, positions, is_stored)
        key_slots = cache + (blocks * BLOCK_STRIDE + positions % BLOCK_SIZE * HEAD_SIZE)[:, None]
        inside = is_stored[:, None] & in_head
        scores = tl.dot(queries, tl.trans(tl.load(key_slots, inside, 0.0)), input_precision="ieee")
        if position_bias is not None:
            scores += tl.load(position_bias + positions[None, :], is_stored[None, :], 0.0)
        if SOFT_CAP is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
        is_visible = (positions[None, :] >= begins[:, None]) & (positions[None, :] < ends[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        values = tl.load(key_slots + KV_HEADS * BLOCK_SIZE * HEAD_SIZE, inside, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak
    return peak, total, mixed


@triton.jit
def merge(peak: Tensor, total: Tensor, mixed: Tensor, new_peak: Tensor, new_total: Tensor, new_mixed: Tensor) -> Tensor:
    """Join two partial softmaxes. An empty one leaves the other's bits as they are."""
    top = tl.maximum(peak, new_peak)
    old_share = tl.exp2(peak - top)
    new_share = tl.exp2(new_peak - top)
    return top, total * old_share + new_total * new_share, mixed * old_share[:, None] + new_mixed * new_share[:, None]
