"""Flash attention over the paged cache, for prompts and decoding alike. store.py has the cache's layout.

The keys are cut into splits by their position. Each split has a partial softmax of its own, and those are merged in
order. So the bits are the same whether one program computes all the splits, or each has its own, as tasks.py decides.
"""

import triton
import triton.language as tl

from .. import tasks
from ..staging import word_of, words_in
from .functions import BLOCK_SIZE, Tensor, below, block_of, tanh

SPLIT_KEYS = tl.constexpr(tasks.SPLIT_KEYS)
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
BITS_OF_ONE = tl.constexpr(0x3F800000)

# In memory, a query's partial softmax is its mixed values, PADDED wide, and then a tail with two numbers.
PARTIAL_TAIL = tl.constexpr(16)
PEAK_IN_TAIL = tl.constexpr(0)
TOTAL_IN_TAIL = tl.constexpr(1)

RANGE_START = tl.constexpr(word_of(tasks.TASK_RANGE, "start"))
RANGE_END = tl.constexpr(word_of(tasks.TASK_RANGE, "end"))
RECORDS_AT = tl.constexpr(word_of(tasks.TASK_RANGE, "records_at"))

TASK_WORDS = tl.constexpr(words_in(tasks.TASK))
FIRST_TASK = tl.constexpr(word_of(tasks.TASK, "first_task"))
FIRST_ROW = tl.constexpr(word_of(tasks.TASK, "first_row"))
NUM_ROWS = tl.constexpr(word_of(tasks.TASK, "num_rows"))
FIRST_POSITION = tl.constexpr(word_of(tasks.TASK, "first_position"))
TABLE_START = tl.constexpr(word_of(tasks.TASK, "table_start"))
NUM_PARTS = tl.constexpr(word_of(tasks.TASK, "num_parts"))
FIRST_PARTIAL = tl.constexpr(word_of(tasks.TASK, "first_partial"))


@triton.jit(do_not_specialize=["window"])
def attend(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,  # this layer's part of block 0
    partials: Tensor,  # [partial, head]
    arrivals: Tensor,  # [a tile's first row, key-value head]: how many of its parts have finished
    position_bias: Tensor,  # [head, BIAS_STRIDE], or None
    sinks: Tensor,  # [head], or None
    input_lengths: Tensor,  # or None if the model has no encoder
    task_range: Tensor,
    block_tables: Tensor,  # the tasks' records follow them
    tables_at: Tensor,  # where the window tables start among those, or None if the layer does not slide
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
    TILE_ROWS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """A tile's queries are a few neighbouring rows of one sequence, times the heads that share a key-value head."""
    kv_head = tl.program_id(1)
    records = block_tables + tl.load(task_range + RECORDS_AT)
    if tables_at is not None:
        block_tables += tl.load(tables_at)
    first_task = tl.load(task_range + RANGE_START) + tl.program_id(0)
    for task in tl.range(first_task, tl.load(task_range + RANGE_END), tl.num_programs(0), disable_licm=True):
        record = records + task * TASK_WORDS
        sequence_rows = tl.load(record + NUM_ROWS)
        num_parts = tl.load(record + NUM_PARTS)
        index = task - tl.load(record + FIRST_TASK)
        part = index % num_parts
        # The last tile sees the most keys, so it goes first.
        rows_before = ((sequence_rows - 1) // TILE_ROWS - index // num_parts) * TILE_ROWS
        num_rows = tl.minimum(sequence_rows - rows_before, TILE_ROWS)
        first_row = tl.load(record + FIRST_ROW) + rows_before
        first_position = tl.load(record + FIRST_POSITION) + rows_before

        # The keys that any of the queries sees, and those of them that are this task's.
        input_length = 0 if input_lengths is None else tl.load(input_lengths + first_row)
        tile_begin, _ = visible_keys(first_position, input_length, window, OVER_INPUT)
        _, tile_end = visible_keys(first_position + num_rows - 1, input_length, window, OVER_INPUT)
        begin = tl.maximum(tile_begin, part * SPLIT_KEYS)
        end = tl.where(num_parts > 1, tl.minimum(tile_end, (part + 1) * SPLIT_KEYS), tile_end)
        if begin < end:
            row_offsets = tl.arange(0, TILE_QUERIES) // GROUP_SIZE
            heads = kv_head * GROUP_SIZE + tl.arange(0, TILE_QUERIES) % GROUP_SIZE
            is_live = row_offsets < num_rows
            rows = first_row + row_offsets
            channels = tl.arange(0, PADDED)[None, :]
            inside = is_live[:, None] & (channels < HEAD_SIZE)
            query_places = (rows * QUERIES_STRIDE + heads * HEAD_SIZE)[:, None] + channels
            peak, total, mixed = attend_to_keys(
                queries=tl.load(queries + query_places, inside, 0.0).to(cache.dtype.element_ty),
                heads=heads,
                row_offsets=tl.minimum(row_offsets, num_rows - 1),
                first_position=first_position,
                num_rows=num_rows,
                cache=cache + kv_head * BLOCK_SIZE * HEAD_SIZE,
                block_table=block_tables + tl.load(record + TABLE_START),
                begin=begin,
                end=end,
                input_length=input_length,
                window=window,
                position_bias=position_bias,
                scale=scale,
                SOFT_CAP=SOFT_CAP,
                OVER_INPUT=OVER_INPUT,
                BIAS_STRIDE=BIAS_STRIDE,
                BLOCK_STRIDE=BLOCK_STRIDE,
                KV_HEADS=KV_HEADS,
                HEAD_SIZE=HEAD_SIZE,
                TILE_KEYS=TILE_KEYS,
            )

            outputs = out + (rows * OUT_STRIDE + heads * HEAD_SIZE)[:, None] + channels
            if num_parts == 1:
                tl.store(outputs, normalized(peak, total, mixed, sinks, heads), inside)
            else:
                PARTIAL_SIZE: tl.constexpr = PADDED + PARTIAL_TAIL
                NUM_HEADS: tl.constexpr = KV_HEADS * GROUP_SIZE
                first_partials = tl.load(record + FIRST_PARTIAL) + (rows_before + row_offsets) * num_parts
                own_partials = partials + (first_partials * NUM_HEADS + heads) * PARTIAL_SIZE
                PART_STRIDE: tl.constexpr = NUM_HEADS * PARTIAL_SIZE
                store_partial(own_partials + part * PART_STRIDE, is_live, peak, total, mixed)

                # The last part to finish merges them all.
                first_part = tile_begin // SPLIT_KEYS
                end_part = tl.cdiv(tile_end, SPLIT_KEYS)
                count = arrivals + first_row * KV_HEADS + kv_head
                tl.debug_barrier()  # every thread's stores come before the count
                if tl.atomic_add(count, 1) == end_part - first_part - 1:
                    tl.store(count, 0)
                    peak, total, mixed = merge_partials(
                        own_partials, is_live, first_part, end_part, PART_STRIDE, PADDED
                    )
                    tl.store(outputs, normalized(peak, total, mixed, sinks, heads), inside)


@triton.jit
def normalized(peak: Tensor, total: Tensor, mixed: Tensor, sinks: Tensor, heads: Tensor) -> Tensor:
    """The mixed values, from a softmax over all of a query's keys."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return mixed / total[:, None]


@triton.jit
def visible_keys(position: Tensor, input_length: Tensor, window: Tensor, OVER_INPUT: tl.constexpr) -> Tensor:
    """Where the keys that a query sees begin and end."""
    if OVER_INPUT:
        begin = tl.zeros_like(position)
        end = begin + input_length
    else:
        end = position + 1
        begin = tl.maximum(end - window, input_length)
    return begin, end


@triton.jit
def attend_to_keys(
    queries: Tensor,
    heads: Tensor,  # [query]
    row_offsets: Tensor,  # [query]
    first_position: Tensor,
    num_rows: Tensor,
    cache: Tensor,  # this head's first key in block 0
    block_table: Tensor,
    begin: Tensor,
    end: Tensor,
    input_length: Tensor,
    window: Tensor,
    position_bias: Tensor,
    scale: Tensor,
    SOFT_CAP: tl.constexpr,
    OVER_INPUT: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> Tensor:
    """A partial softmax, in base 2, over a range of keys. Those that a query cannot see change none of its bits."""
    QUERIES: tl.constexpr = queries.shape[0]
    PADDED: tl.constexpr = queries.shape[1]
    own_positions = first_position + row_offsets
    begins, ends = visible_keys(own_positions, input_length, window, OVER_INPUT)
    latest_begin, _ = visible_keys(first_position + num_rows - 1, input_length, window, OVER_INPUT)
    _, earliest_end = visible_keys(first_position, input_length, window, OVER_INPUT)
    if position_bias is not None:  # so that a key's position indexes it
        position_bias += (heads * BIAS_STRIDE + BIAS_STRIDE // 2 - own_positions)[:, None]
    channels = tl.arange(0, PADDED)[None, :]

    merged_peak, merged_total, merged_mixed = empty_partial(QUERIES, PADDED)
    peak, total, mixed = empty_partial(QUERIES, PADDED)
    # One loop goes through all the splits, so that its loads run ahead across their borders.
    for start in range(begin // TILE_KEYS * TILE_KEYS, end, TILE_KEYS):
        if start == start // SPLIT_KEYS * SPLIT_KEYS:
            merged_peak, merged_total, merged_mixed = merge(merged_peak, merged_total, merged_mixed, peak, total, mixed)
            # The old sums now count for exactly nothing. To clear them in a branch would slow an H100's products.
            peak = tl.full((QUERIES,), LOWEST, tl.float32)

        positions = start + tl.arange(0, TILE_KEYS)
        is_stored = (positions >= begin) & (positions < end)  # other slots may hold NaN
        blocks = block_of(block_table, positions, is_stored)
        key_slots = cache + (blocks * BLOCK_STRIDE + positions % BLOCK_SIZE * HEAD_SIZE)[:, None] + channels
        inside = is_stored[:, None] & below(channels, HEAD_SIZE, PADDED)
        scores = tl.dot(queries, tl.trans(tl.load(key_slots, inside, 0.0)), input_precision="ieee")
        if position_bias is not None:
            scores += tl.load(position_bias + positions[None, :], is_stored[None, :], 0.0)
        if SOFT_CAP is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
        if (start < latest_begin) | (start + TILE_KEYS > earliest_end):
            is_visible = (positions[None, :] >= begins[:, None]) & (positions[None, :] < ends[:, None])
            scores = tl.where(is_visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * rescale + sum_of_weights(weights)
        values = tl.load(key_slots + KV_HEADS * BLOCK_SIZE * HEAD_SIZE, inside, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
    return merge(merged_peak, merged_total, merged_mixed, peak, total, mixed)


@triton.jit
def sum_of_weights(weights: Tensor) -> Tensor:
    """Of each row, as integers, so that the order cannot show. Floats from 1 to 2 are evenly spaced, 2**-23 apart."""
    counts = (weights + 1).to(tl.int32, bitcast=True) - BITS_OF_ONE
    return tl.sum(counts, 1).to(tl.float32) * 2.0**-23


@triton.jit
def empty_partial(QUERIES: tl.constexpr, PADDED: tl.constexpr) -> Tensor:
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, PADDED), tl.float32)


@triton.jit
def merge(peak: Tensor, total: Tensor, mixed: Tensor, new_peak: Tensor, new_total: Tensor, new_mixed: Tensor) -> Tensor:
    """Join two partial softmaxes. An empty one leaves the other's bits as they are."""
    top = tl.maximum(peak, new_peak)
    old_share = tl.exp2(peak - top)
    new_share = tl.exp2(new_peak - top)
    return top, total * old_share + new_total * new_share, mixed * old_share[:, None] + new_mixed * new_share[:, None]


@triton.jit
def store_partial(partials: Tensor, is_live: Tensor, peak: Tensor, total: Tensor, mixed: Tensor) -> None:
    PADDED: tl.constexpr = mixed.shape[1]
    tl.store(partials[:, None] + tl.arange(0, PADDED)[None, :], mixed, is_live[:, None])
    tl.store(partials + PADDED + PEAK_IN_TAIL, peak, is_live)
    tl.store(partials + PADDED + TOTAL_IN_TAIL, total, is_live)


@triton.jit
def merge_partials(
    partials: Tensor,  # [query]: its part 0
    is_live: Tensor,
    first_part: Tensor,
    end_part: Tensor,
    PART_STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
) -> Tensor:
    """The softmax that other programs left in parts. The loads pass by this processor's cache, which is stale."""
    QUERIES: tl.constexpr = partials.shape[0]
    channels = tl.arange(0, PADDED)[None, :]
    peak, total, mixed = empty_partial(QUERIES, PADDED)
    for part in tl.range(first_part, end_part, loop_unroll_factor=4 if QUERIES <= 16 else 1):
        stored = partials + part * PART_STRIDE
        part_mixed = tl.load(stored[:, None] + channels, is_live[:, None], 0.0, cache_modifier=".cg")
        part_peak = tl.load(stored + PADDED + PEAK_IN_TAIL, is_live, 0.0, cache_modifier=".cg")
        part_total = tl.load(stored + PADDED + TOTAL_IN_TAIL, is_live, 1.0, cache_modifier=".cg")
        peak, total, mixed = merge(peak, total, mixed, part_peak, part_total, part_mixed)
    return peak, total, mixed
