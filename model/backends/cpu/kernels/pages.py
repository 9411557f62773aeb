"""A page is one block's keys and values for one layer and head. Both are panels, so attention is the weights' product.

In floats it is the keys, [head_size][token], then the values in panels of [token][LANES]. In integers each
lane is a pair, of two parts of a key or of two tokens' values, and the keys' and the values' scales come last.

Each function here comes in both precisions. `pages` is one head's page in block 0.
"""

import numpy as np

from .... import arithmetic
from ....program.int8 import GROUP
from ..jit import ceil_div, inlined, kernel
from ..simd.pointers import Floats, Ints, Pointer, as_floats, as_ints, as_shorts, by_precision
from ..simd.records import Record
from ..simd.target import LANES, TILE_ROWS
from ..simd.tiles import accumulate, accumulate_pairs, add_scaled, load_tile, store_tile, zeros
from ..simd.vectors import largest, load, maximum, splat, store, total
from . import tiles
from .functions import copy, first_lanes, lanes_between, prefetch_vector
from .integers import ACTIVATION_NORM, GROUP_FLOATS, PAIRS, quantize_group
from .records import Step
from .tiles import RowCount, for_any_rows

VALUE_PEAK = 8191  # so that a group of tokens' values has a norm under 2**16
PREFETCH_BLOCKS = 2  # how far ahead


class PageLayout(Record):
    """One layer's. Sizes and offsets are in units of four bytes."""

    head_size: int
    values_at: int
    key_scales_at: int
    value_scales_at: int
    page_size: int
    layer_at: int = 0  # where its first head's page lies in a block
    block_stride: int = 0
    slides: bool = False  # whether it is in the window blocks


def page_layout(head_size: int, in_integers: bool) -> PageLayout:
    padded = arithmetic.round_up(head_size, LANES)
    key_vectors = arithmetic.ceil_div(head_size, 2) if in_integers else head_size
    value_vectors = padded // 2 if in_integers else padded
    scales_at = (key_vectors + value_vectors) * LANES
    return PageLayout(
        head_size=head_size,
        values_at=key_vectors * LANES,
        key_scales_at=scales_at,
        value_scales_at=scales_at + LANES,
        page_size=scales_at + 2 * LANES if in_integers else scales_at,
    )


@inlined
def pages_of(cache: Pointer, layout: PageLayout, head: int) -> Pointer:
    return cache + (layout.layer_at + head * layout.page_size)


@inlined
def page_at(pages: Pointer, layout: PageLayout, step: Step, entry: int) -> Pointer:
    """`entry` counts through all the step's block tables."""
    tables = step.window_tables if layout.slides else step.block_tables
    return pages + tables[entry] * layout.block_stride


@inlined
def page_ahead(pages: Pointer, layout: PageLayout, step: Step, entry: int) -> Pointer:
    """The one to prefetch. Past a sequence's last come those of the next, which is likely to be the next task."""
    return page_at(pages, layout, step, min(entry + PREFETCH_BLOCKS, step.num_table_entries - 1))


# Write one token's key and value.


@inlined
def put_floats(page: Floats, layout: PageLayout, lane: int, key: Floats, value: Floats, spare: Floats) -> None:
    for k in range(layout.head_size):
        page[k * LANES + lane] = key[k]
    for at in range(0, layout.head_size, LANES):
        store(page + (layout.values_at + (at + lane) * LANES), load(value + at))


@inlined
def put_integers(page: Ints, layout: PageLayout, lane: int, key: Floats, value: Floats, spare: Floats) -> None:
    size = layout.head_size
    as_floats(page)[layout.key_scales_at + lane] = quantize_group(key, spare, size, ACTIVATION_NORM)
    for pair in range(layout.values_at // LANES):
        page[pair * LANES + lane] = as_ints(spare)[pair]

    peaks = splat(1e-16)
    nan_if_not_finite = splat(0.0)
    for at in range(0, size, LANES):
        x = first_lanes(load(value + at), size - at)
        peaks = maximum(maximum(x, 0.0 - x), peaks)
        nan_if_not_finite += x * 0.0
    scale = largest(peaks) / np.float32(VALUE_PEAK) + total(nan_if_not_finite)
    as_floats(page)[layout.value_scales_at + lane] = scale
    for at in range(0, size, LANES):
        store(as_shorts(spare), first_lanes(load(value + at), size - at) * (np.float32(1) / scale))
        # One at a time, because another thread may be writing the other token of the pair.
        pairs = as_shorts(page + (layout.values_at + (at + lane) // 2 * LANES)) + lane % 2
        for k in range(LANES):
            pairs[2 * k] = as_shorts(spare)[k]


put = by_precision(put_floats, put_integers)


# Write a query as a row of a tile, `stride` long.


@inlined
def copy_query(pages: Floats, x: Floats, size: int, y: Floats, stride: int) -> None:
    copy(x, y, size)


@inlined
def quantize_query(pages: Ints, x: Floats, size: int, y: Floats, stride: int) -> None:
    y[stride - 1] = quantize_group(x, y, size, ACTIVATION_NORM)


prepare_query = by_precision(copy_query, quantize_query)


# y = queries @ a page's keys. Meanwhile, prefetch the keys of the page `ahead`.


@inlined
def score_floats(
    page: Floats, rows: int, layout: PageLayout, queries: Floats, stride: int, y: Floats, y_stride: int, ahead: Floats
) -> None:
    tiles.multiply(page, rows, layout.head_size, queries, stride, y, y_stride, ahead, LANES)


@for_any_rows
@kernel
def score_integers(
    page: Ints, rows: RowCount, layout: PageLayout, queries: Floats, stride: int, y: Floats, y_stride: int, ahead: Ints
) -> None:
    sums = zeros(rows)
    for pair in range(layout.values_at // LANES):
        prefetch_vector(ahead + pair * LANES)
        sums = accumulate_pairs(sums, queries + pair, stride, load(as_floats(page) + pair * LANES))
    prefetch_vector(ahead + layout.key_scales_at)
    prefetch_vector(ahead + layout.value_scales_at)
    key_scales = load(as_floats(page) + layout.key_scales_at)
    query_scales = queries + (stride - 1)
    store_tile(y, y_stride, add_scaled(zeros(rows), sums, query_scales, stride, key_scales))


score = by_precision(score_floats, score_integers)


# Return the softmax's weights x, for the keys from `begin` to `end`, in the form that `mix` takes.


@inlined
def keep_weights(
    pages: Floats, rows: int, layout: PageLayout, step: Step, table: int, x: Floats, stride: int, begin: int, end: int
) -> Floats:
    return x


@kernel
def quantize_weights(
    pages: Ints, rows: int, layout: PageLayout, step: Step, table: int, x: Floats, stride: int, begin: int, end: int
) -> Floats:
    """Fold the values' scales into the weights, and write them after x, as integers.py lays out activations."""
    groups = x + TILE_ROWS * stride
    for group in range(begin // GROUP, ceil_div(end, GROUP)):
        for at in range(group * GROUP, (group + 1) * GROUP, LANES):
            is_scored = begin - LANES < at < end  # else there may be no such block, and x may hold anything
            page = as_floats(page_at(pages, layout, step, table + (at if is_scored else begin) // LANES))
            scales = lanes_between(load(page + layout.value_scales_at), begin - at, end - at, 0.0)
            for row in range(rows):
                weights = x + (row * stride + at)
                store(weights, load(weights) * scales if is_scored else scales)
        for row in range(rows):
            y = groups + (group * TILE_ROWS + row) * GROUP_FLOATS
            y[PAIRS] = quantize_group(x + (row * stride + group * GROUP), y, GROUP, ACTIVATION_NORM)
    return groups


prepare_weights = by_precision(keep_weights, quantize_weights)


# y = x[:, begin:end] @ values[begin:end, channel : channel + LANES]


@for_any_rows
@kernel
def mix_floats(
    pages: Floats,
    rows: RowCount,
    layout: PageLayout,
    step: Step,
    table: int,
    x: Floats,
    stride: int,
    begin: int,
    end: int,
    channel: int,
    y: Floats,
) -> None:
    panels = pages + (layout.values_at + channel * LANES)
    sums = zeros(rows)
    for block in range(begin // LANES, ceil_div(end, LANES)):
        panel = page_at(panels, layout, step, table + block)
        ahead = page_ahead(panels, layout, step, table + block)
        start = block * LANES
        for token in range(max(begin - start, 0), min(end - start, LANES)):
            prefetch_vector(ahead + token * LANES)
            sums = accumulate(sums, x + (start + token), stride, load(panel + token * LANES))
    store_tile(y, LANES, sums)


@for_any_rows
@kernel
def mix_integers(
    pages: Ints,
    rows: RowCount,
    layout: PageLayout,
    step: Step,
    table: int,
    x: Floats,
    stride: int,
    begin: int,
    end: int,
    channel: int,
    y: Floats,
) -> None:
    """A token out of range has a weight of 0, and no integer is NaN, so pages are multiplied whole."""
    panels = as_floats(pages) + (layout.values_at + channel // 2 * LANES)
    store_tile(y, LANES, zeros(rows))
    for group in range(begin // GROUP, ceil_div(end, GROUP)):
        group_weights = x + group * TILE_ROWS * GROUP_FLOATS
        first_block = max(group * GROUP, begin) // LANES
        end_block = ceil_div(min((group + 1) * GROUP, end), LANES)
        sums = zeros(rows)
        for block in range(first_block, end_block):
            panel = page_at(panels, layout, step, table + block)
            ahead = page_ahead(panels, layout, step, table + block)
            weights = group_weights + block * LANES % GROUP // 2
            for pair in range(LANES // 2):
                prefetch_vector(ahead + pair * LANES)
                sums = accumulate_pairs(sums, weights + pair, GROUP_FLOATS, load(panel + pair * LANES))
        store_tile(y, LANES, add_scaled(load_tile(rows, y, LANES), sums, group_weights + PAIRS, GROUP_FLOATS, 1.0))


mix = by_precision(mix_floats, mix_integers)
