"""Attention over the paged cache. A task is one tile of queries against one key-value head.

A key-value head's queries are numbered row * group_size + their place in the group.
"""

import numpy as np

from .... import arithmetic
from ....program.int8 import GROUP
from ..jit import ceil_div, inlined, kernel, round_up
from ..simd.pointers import Floats, Ints, Pointer
from ..simd.records import Record
from ..simd.target import LANES, TILE_ROWS
from ..simd.vectors import largest, load, maximum, minimum, splat, store, total
from . import pages
from .functions import EXP_RANGE, exp, lanes_between, multiply_channels, store_first, tanh
from .pages import PageLayout
from .records import Matrix, Step, row_of


class Tiling(Record):
    """How a step's queries are cut into tiles. All layers with one size of group share it."""

    group_size: int
    selected: bool  # whether they are only the sampled rows'
    count: Ints  # one number
    starts: Ints  # each tile's first query, then the number of queries


class AttendOp(Record):
    queries: Matrix
    y: Matrix
    num_kv_heads: int
    tiling: Tiling
    layout: PageLayout
    over_input: bool
    window: int
    scale: float
    soft_cap: float  # 0 for none
    position_bias: Matrix  # [head], starting at the column for a distance of 0; or null
    sinks: Floats  # [head], or null
    query_factors: Floats  # [key-value head][head_size], or null; see outliers.py
    output_factors: Floats


def scratch_size(context: int, head_size: int) -> int:
    """The floats that `attend` needs: mostly a tile's scores, and then their int16s."""
    return 2 * TILE_ROWS * (context + arithmetic.round_up(head_size, LANES) + 2 * GROUP)


@inlined
def plan_tiles(tiling: Tiling, step: Step) -> None:
    """No tile spans two sequences."""
    count = 0
    for sequence in range(step.num_sequences):
        first_query = step.sequence_starts[sequence] * tiling.group_size
        end_query = step.sequence_starts[sequence + 1] * tiling.group_size
        for query in range(first_query, end_query, TILE_ROWS):
            tiling.starts[count] = query
            count += 1
    tiling.starts[count] = step.num_rows * tiling.group_size
    tiling.count[0] = count


@inlined
def key_range(op: AttendOp, step: Step, row: int) -> tuple[int, int]:
    input_length = step.input_lengths[row] if step.input_lengths else 0
    if op.over_input:
        return 0, input_length
    end = step.positions[row] + 1
    return max(end - op.window, input_length), end


@kernel
def attend(op: AttendOp, step: Step, cache: Pointer, task: int, scratch: Floats) -> None:
    layout = op.layout
    size = layout.head_size
    group_size = op.tiling.group_size
    kv_head, tile = divmod(task, op.tiling.count[0])
    first_query = op.tiling.starts[tile]
    height = op.tiling.starts[tile + 1] - first_query
    first_head = kv_head * group_size
    own_pages = pages.pages_of(cache, layout, kv_head)
    table = step.table_starts[first_query // group_size]
    # The keys that any of the tile's queries sees.
    begin, _ = key_range(op, step, first_query // group_size)
    _, end = key_range(op, step, (first_query + height - 1) // group_size)

    query_stride = round_up(size, LANES)
    stride = round_up(end, GROUP) + LANES  # an odd number of vectors spreads over the sets of the CPU's cache
    spare = scratch
    sums = spare + LANES  # [query]
    mixed = sums + LANES  # [query][LANES]
    queries = mixed + TILE_ROWS * LANES  # [query][query_stride]
    scores = queries + TILE_ROWS * query_stride  # [query][stride], by the key's position

    for index in range(height):
        row, member = divmod(first_query + index, group_size)
        query = row_of(op.queries, row) + (first_head + member) * size
        if op.query_factors:  # the scores' room is free as yet
            query = multiply_channels(query, op.query_factors + kv_head * size, scores, size)
        pages.prepare_query(own_pages, query, size, queries + index * query_stride, query_stride)

    for block in range(begin // LANES, ceil_div(end, LANES)):
        page = pages.page_at(own_pages, layout, step, table + block)
        ahead = pages.page_ahead(own_pages, layout, step, table + block)
        pages.score(page, height, layout, queries, query_stride, scores + block * LANES, stride, ahead)

    for index in range(height):
        row, member = divmod(first_query + index, group_size)
        own_scores = scores + index * stride
        scale = adjust_scores(op, own_scores, begin, end, first_head + member, step.positions[row])
        own_begin, own_end = key_range(op, step, row)
        sums[index], peak = softmax_numerators(own_scores, begin, end, own_begin, own_end, scale)
        if op.sinks:
            sums[index] += largest(exp(minimum(EXP_RANGE, splat(op.sinks[first_head + member] - peak * scale))))

    weights = pages.prepare_weights(own_pages, height, layout, step, table, scores, stride, begin, end)
    for channel in range(0, size, LANES):
        pages.mix(own_pages, height, layout, step, table, weights, stride, begin, end, channel, mixed)
        for index in range(height):
            row, member = divmod(first_query + index, group_size)
            output = load(mixed + index * LANES) * (np.float32(1) / sums[index])
            if op.output_factors:
                output *= load(op.output_factors + (kv_head * size + channel))
            y = row_of(op.y, row) + ((first_head + member) * size + channel)
            store_first(y, output, size - channel, spare)


@inlined
def adjust_scores(op: AttendOp, scores: Floats, begin: int, end: int, head: int, position: int) -> float:
    """Apply any position bias and soft cap to one query's scores. Return what is left to multiply them by."""
    if op.position_bias.start:
        bias = row_of(op.position_bias, head) + -position
        for at in range(begin // LANES * LANES, end, LANES):
            store(scores + at, load(scores + at) + load(bias + at))
    if op.soft_cap == 0:
        return op.scale
    for at in range(begin // LANES * LANES, end, LANES):
        store(scores + at, tanh(load(scores + at) * (op.scale / op.soft_cap)))
    return op.soft_cap


@inlined
def softmax_numerators(
    scores: Floats, begin: int, end: int, own_begin: int, own_end: int, scale: float
) -> tuple[float, float]:
    """Turn scores[begin:end] into weights, 0 outside the query's own range. Return their sum, and the best score.

    A key's lane is fixed by its position and the rest add exact zeros, so the tile's range changes no bit.
    """
    peaks = splat(-np.inf)
    for at in range(begin // LANES * LANES, end, LANES):
        x = load(scores + at)
        if at < own_begin or at + LANES > own_end:
            x = lanes_between(x, own_begin - at, own_end - at, -np.inf)
            store(scores + at, x)
        peaks = maximum(x, peaks)
    peak = largest(peaks)
    sums = splat(0.0)
    for at in range(begin // LANES * LANES, end, LANES):
        weights = exp((load(scores + at) - peak) * scale)
        store(scores + at, weights)
        sums += weights
    return total(sums), peak
