"""A page is one block's keys and values for one layer and head. Both are panels, so attention is the weights' product.

In floats it is the keys, [head_size][token], then the values in panels of [token][LANES]. In integers each
lane is a pair, of two parts of a key or of two tokens' values, and each token's two scales come last.
"""

from typing import Any

import numpy as np

from . import tiles
from .functions import copy, first_lanes, lanes_between, prefetch_vector
from .integers import ACTIVATION_NORM, GROUP, PAIRS, RECORD, quantize_group
from .jit import inlined, kernel
from .simd import (
    LANES,
    TILE_ROWS,
    Pointer,
    accumulate,
    accumulate_pairs,
    add_scaled,
    as_shorts,
    by_precision,
    floats,
    ints,
    largest,
    load,
    load_tile,
    maximum,
    splat,
    store,
    store_tile,
    total,
    zeros,
)
from .tables import Record
from .tiles import Rows, for_any_rows

VALUE_PEAK = 8191  # so that a group of tokens' values has a norm under 2**16


def page_layout(head_size: int, in_integers: bool) -> dict[str, int]:
    """Where the values and the scales start, and the page's size, in units of four bytes."""
    padded = -(-head_size // LANES) * LANES
    keys, values, scales = (-(-head_size // 2), padded // 2, 2) if in_integers else (head_size, padded, 0)
    return {
        "values_at": keys * LANES,
        "scales_at": (keys + values) * LANES,
        "page_size": (keys + values + scales) * LANES,
    }


@inlined
def block_ahead(step: Record, index: int) -> int:
    """The block to prefetch. Past a sequence's last come those of the next, which is likely to be the next task."""
    return ints(step.block_tables)[min(index + 2, step.num_blocks - 1)]


@inlined
def put_floats(step: Record, page: Pointer, lane: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    for k in range(step.head_size):
        page[k * LANES + lane] = key[k]
    for at in range(0, step.head_size, LANES):
        store(page + (step.values_at + (at + lane) * LANES), load(value + at))


@inlined
def put_integers(step: Record, page: Pointer, lane: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    size, scales = step.head_size, floats(page) + (step.scales_at + lane)
    scales[0] = quantize_group(key, spare, size, ACTIVATION_NORM)
    for pair in range(step.values_at // LANES):
        page[pair * LANES + lane] = ints(spare)[pair]
    peaks, faults = splat(1e-16), splat(0.0)
    for at in range(0, size, LANES):
        x = first_lanes(load(value + at), size - at)
        peaks, faults = maximum(maximum(x, 0.0 - x), peaks), faults + x * 0.0
    scales[LANES] = scale = largest(peaks) / np.float32(VALUE_PEAK) + total(faults)  # NaN if any is not finite
    for at in range(0, size, LANES):
        store(as_shorts(spare), first_lanes(load(value + at), size - at) * (np.float32(1) / scale))
        # One at a time, because another thread may be writing the other token of the pair.
        pairs = as_shorts(page + (step.values_at + (at + lane) // 2 * LANES)) + lane % 2
        for k in range(LANES):
            pairs[2 * k] = as_shorts(spare)[k]


@inlined
def copy_query(x: Pointer, y: Pointer, size: int, stride: int) -> None:
    copy(x, y, size)


@inlined
def quantize_query(x: Pointer, y: Pointer, size: int, stride: int) -> None:
    y[stride - 1] = quantize_group(x, y, size, ACTIVATION_NORM)


@inlined
def score_floats(rows: int, arguments: tuple[Any, ...]) -> None:
    step, x, stride, page, y, y_stride, ahead = arguments
    tiles.multiply(rows, (x, stride, page, step.head_size, y, y_stride, ahead, LANES))


@kernel
def score_integers(
    rows: Rows, step: Record, x: Pointer, stride: int, page: Pointer, y: Pointer, y_stride: int, ahead: Pointer
) -> None:
    """y = x @ the page's keys. Meanwhile it prefetches the keys of the page `ahead`."""
    sums = zeros(rows)
    for pair in range(step.values_at // LANES):
        prefetch_vector(ahead + pair * LANES)
        sums = accumulate_pairs(sums, x + pair, stride, load(floats(page) + pair * LANES))
    prefetch_vector(ahead + step.scales_at)
    prefetch_vector(ahead + (step.scales_at + LANES))
    store_tile(
        y, y_stride, add_scaled(zeros(rows), sums, x + (stride - 1), stride, load(floats(page) + step.scales_at))
    )


@inlined
def keep_shares(
    step: Record, pages: Pointer, table: int, rows: int, x: Pointer, stride: int, first: int, last: int
) -> Pointer:
    return x


@kernel
def quantize_shares(
    step: Record, pages: Pointer, table: int, rows: int, x: Pointer, stride: int, first: int, last: int
) -> Pointer:
    """Fold the values' scales into the softmax's shares, and write those after x as [group][row][RECORD]."""
    records = x + TILE_ROWS * stride
    for group in range(first // GROUP, (last - 1) // GROUP + 1):
        for at in range(group * GROUP, (group + 1) * GROUP, LANES):
            is_seen = first - LANES < at < last
            page = (
                floats(pages) + ints(step.block_tables)[table + (at if is_seen else first) // LANES] * step.block_stride
            )
            scales = lanes_between(load(page + (step.scales_at + LANES)), first - at, last - at, 0.0)
            for row in range(rows):
                store(x + (row * stride + at), load(x + (row * stride + at)) * scales if is_seen else scales)
        for row in range(rows):
            record = records + (group * TILE_ROWS + row) * RECORD
            record[PAIRS] = quantize_group(x + (row * stride + group * GROUP), record, GROUP, ACTIVATION_NORM)
    return records


@kernel
def mix_floats(
    rows: Rows,
    step: Record,
    x: Pointer,
    stride: int,
    pages: Pointer,
    table: int,
    first: int,
    last: int,
    at: int,
    y: Pointer,
) -> None:
    """y = x[:, first:last] @ values[first:last, at : at + LANES]."""
    final, panels = (last - 1) // LANES, pages + (step.values_at + at * LANES)
    sums = zeros(rows)
    for index in range(first // LANES, final + 1):
        panel, start = panels + ints(step.block_tables)[table + index] * step.block_stride, index * LANES
        ahead = panels + block_ahead(step, table + index) * step.block_stride
        for k in range(max(first - start, 0), min(last - start, LANES)):
            prefetch_vector(ahead + k * LANES)
            sums = accumulate(sums, x + (start + k), stride, load(panel + k * LANES))
    store_tile(y, LANES, sums)


@kernel
def mix_integers(
    rows: Rows,
    step: Record,
    x: Pointer,
    stride: int,
    pages: Pointer,
    table: int,
    first: int,
    last: int,
    at: int,
    y: Pointer,
) -> None:
    """A token out of range has a share of 0, and no integer is NaN, so pages are multiplied whole."""
    final, panels = (last - 1) // LANES, floats(pages) + (step.values_at + at // 2 * LANES)
    store_tile(y, LANES, zeros(rows))
    for group in range(first // GROUP, (last - 1) // GROUP + 1):
        sums, records = zeros(rows), x + group * TILE_ROWS * RECORD
        for index in range(max(group * GROUP, first) // LANES, min((group + 1) * GROUP // LANES, final + 1)):
            panel, shares = (
                panels + ints(step.block_tables)[table + index] * step.block_stride,
                records + index * LANES % GROUP // 2,
            )
            ahead = panels + block_ahead(step, table + index) * step.block_stride
            for pair in range(LANES // 2):
                prefetch_vector(ahead + pair * LANES)
                sums = accumulate_pairs(sums, shares + pair, RECORD, load(panel + pair * LANES))
        store_tile(y, LANES, add_scaled(load_tile(zeros(rows), y, LANES), sums, records + PAIRS, RECORD, 1.0))


put = by_precision(put_floats, put_integers)
prepare_query = by_precision(copy_query, quantize_query)
score = by_precision(score_floats, for_any_rows(score_integers))
prepare_shares = by_precision(keep_shares, quantize_shares)
mix = by_precision(for_any_rows(mix_floats), for_any_rows(mix_integers))
