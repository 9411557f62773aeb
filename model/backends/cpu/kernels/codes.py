"""Products with weights that were quantized already, whose codes are kept as they are. See program/quantized.py.

Activations are int8, with a scale for each slice of the depth. A slice's sum is exact, and slices are added in order,
so here too a row's bits do not depend on its tile. simd/codes.py has the layouts of both operands' slices.

A panel is a chunk for each CHUNK steps of depth. A chunk has a Vector's worth of each of its scales, offsets,
multipliers and offset multipliers, as far as its format has those, and then its slices. The last may have fewer slices.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from ..jit import ceil_div, inlined, kernel
from ..simd.codes import (
    HALF_SUMS_AT,
    LARGEST_ACTIVATION,
    RUN_BYTES,
    SCALE_AT,
    SLICE,
    SLICE_FLOATS,
    SUM_AT,
    Coding,
    load_bfloat16,
    slice_adder,
)
from ..simd.pointers import NULL, Bytes, Floats, Longs, as_bytes, as_floats, as_halves, prefetch_near
from ..simd.records import Record, reader_of
from ..simd.target import LANES, TILE_ROWS
from ..simd.vectors import Vector, largest, load, maximum, splat, store, total
from .functions import first_lanes
from .tiles import STRIP, RowCount, for_rows_up_to

CHUNK = 256
CHUNK_SLICES = CHUNK // SLICE
PREFETCH_BYTES = 12 << 10  # how far ahead: it must stay in the first-level cache until it is used
MOST_BLOCK_ROWS = 12 * TILE_ROWS  # of one task, whose sums are all kept until its end
CODINGS = [Coding(4), Coding(6, group=SLICE // 2), Coding(5), Coding(8), Coding(4, has_table=True)]
FACTOR_FLOATS = 2 * LANES * CHUNK // (SLICE // 2)  # of one chunk's scales and offsets
LINE_BYTES = 64
ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


class ScaleType(IntEnum):
    float16 = 0
    bfloat16 = 1
    float32 = 2


class PanelFormat(Record):
    """The places are in bytes from a chunk's start, where the scales are, and 0 for what the format lacks."""

    coding: int  # in CODINGS
    bits: int
    most_rows: int
    group_shift: int  # the logarithm of a group's size, as division is slow
    span_shift: int
    scale_type: int
    zero: float
    table: Bytes
    offsets_at: int
    multipliers_at: int
    offset_multipliers_at: int
    slices_at: int
    chunk_size: int


class CodedPanels(Record):
    """By panel. They are null for a weight that is not stored as codes."""

    starts: Longs = NULL  # among all the packed weights; and then the last one's end
    formats: Longs = NULL  # the address of a PanelFormat


read_format = reader_of(PanelFormat)


@inlined
def quantize_slice(x: Floats, y: Floats, count: int) -> None:
    """Write `count` values, and then zeros. The sums are NaN if any value is not finite."""
    peaks = splat(1e-30)
    for at in range(0, SLICE, LANES):
        values = first_lanes(load(x + at), count - at)
        peaks = maximum(peaks, maximum(values, 0.0 - values))
    scale = largest(peaks) * np.float32(1 / LARGEST_ACTIVATION)
    sums = splat(0.0)
    for at in range(0, SLICE, LANES):
        rounded = first_lanes(load(x + at), count - at) * (np.float32(1) / scale) + ROUNDER - ROUNDER
        store(as_bytes(y) + at, rounded)
        sums += rounded
        if at == 0:
            y[HALF_SUMS_AT] = total(first_lanes(rounded, SLICE // 2))
    y[SCALE_AT] = scale
    y[SUM_AT] = total(sums)
    y[HALF_SUMS_AT + 1] = y[SUM_AT] - y[HALF_SUMS_AT]


@inlined
def load_scales(scales: Bytes, span: int, scale_type: int) -> Vector:
    if scale_type == ScaleType.float16.value:
        return load(as_halves(scales) + span * LANES)
    if scale_type == ScaleType.bfloat16.value:
        return load_bfloat16(as_halves(scales) + span * LANES)
    return load(as_floats(scales) + span * LANES)


@kernel
def read_factors(form: PanelFormat, chunk: Bytes, num_slices: int, factors: Floats) -> None:
    """Write each group's scales and offsets, so that a weight is its level times the one, plus the other."""
    num_groups = (num_slices * SLICE) >> form.group_shift
    span_bits = form.span_shift - form.group_shift  # of a group's number, that count within its span
    span_scales = splat(0.0)
    span_offsets = splat(0.0)
    for group in range(num_groups):
        span = group >> span_bits
        if group == span << span_bits:
            span_scales = load_scales(chunk, span, form.scale_type)
            if form.offsets_at:
                span_offsets = load_scales(chunk + form.offsets_at, span, form.scale_type)
        scales = span_scales
        offsets = span_offsets
        if form.multipliers_at:
            scales *= load(chunk + (form.multipliers_at + group * LANES))
        if form.offset_multipliers_at:
            offsets *= load(chunk + (form.offset_multipliers_at + group * LANES))
        store(factors + 2 * group * LANES, scales)
        store(factors + (2 * group + 1) * LANES, offsets - scales * form.zero)


def chunk_adder(coding: Coding) -> Any:
    add_slice = slice_adder(coding)
    slice_bytes = coding.bits * RUN_BYTES
    factor_floats = 2 * LANES * SLICE // coding.group
    num_prefetches = slice_bytes // LINE_BYTES + 2  # enough for its share of the scales too

    @kernel
    def add_chunk(
        slices: Bytes,
        rows: RowCount,
        num_slices: int,
        table: Bytes,
        factors: Floats,
        x: Floats,
        x_stride: int,
        y: Floats,
        ahead: Bytes,
        pace: int,
    ) -> None:
        """Add to rows of y that are STRIP apart. With each slice, prefetch the next `pace` bytes from `ahead` on."""
        spacing = pace // num_prefetches
        for _ in range(num_slices):
            for line in range(num_prefetches):
                prefetch_near(ahead + line * spacing)
            add_slice(rows, slices, table, factors, x, y, STRIP)
            slices += slice_bytes
            factors += factor_floats
            x += x_stride
            ahead += pace

    return for_rows_up_to(coding.most_rows, add_chunk)


def for_any_coding(first: int = 0) -> Any:
    """The adders of the codings from `first` on, as one that takes a coding's number before their own arguments."""
    own = chunk_adder(CODINGS[first])
    if first == len(CODINGS) - 1:
        return inlined(lambda coding, *arguments: own(*arguments))
    later = for_any_coding(first + 1)

    @inlined
    def choose(coding: int, *arguments: Any) -> None:
        if coding == first:
            own(*arguments)
        else:
            later(coding, *arguments)

    return choose


add_chunk = for_any_coding()


@kernel
def multiply(
    weights: Bytes,
    panels: CodedPanels,
    strip: int,
    depth: int,
    rows: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    next_strip: int,
    factors: Floats,
) -> None:
    """y = x @ strip, in rows that are STRIP apart. Each chunk is read once, and serves all the rows."""
    num_slices = ceil_div(depth, SLICE)
    strip_end = panels.starts[2 * strip + 2]
    distance = min(PREFETCH_BYTES, strip_end - panels.starts[2 * strip])
    for at in range(0, rows * STRIP, LANES):
        store(y + at, 0.0)

    for side in range(2):
        form = read_format(panels.formats[2 * strip + side], 0)
        num_tiles = ceil_div(rows, form.most_rows)
        height = ceil_div(rows, num_tiles)
        chunk_at = panels.starts[2 * strip + side]
        pace = ceil_div(form.chunk_size, num_tiles * CHUNK_SLICES)
        for first_slice in range(0, num_slices, CHUNK_SLICES):
            chunk = as_bytes(weights) + chunk_at
            count = min(num_slices - first_slice, CHUNK_SLICES)
            ahead_at = chunk_at + distance
            if ahead_at >= strip_end:
                ahead_at += next_strip - strip_end
            read_factors(form, chunk, count, factors)
            for row in range(0, rows, height):
                add_chunk(
                    form.coding,
                    chunk + form.slices_at,
                    min(height, rows - row),
                    count,
                    form.table,
                    factors,
                    x + (first_slice * x_stride + row * SLICE_FLOATS),
                    x_stride,
                    y + (row * STRIP + side * LANES),
                    as_bytes(weights) + ahead_at,
                    pace,
                )
                ahead_at += count * pace
            chunk_at += form.chunk_size


@kernel
def read_column(weights: Bytes, panels: CodedPanels, column: int, depth: int, y: Floats, factors: Floats) -> None:
    panel, lane = divmod(column, LANES)
    form = read_format(panels.formats[panel], 0)
    for start in range(0, depth, CHUNK):
        chunk = as_bytes(weights) + (panels.starts[panel] + start // CHUNK * form.chunk_size)
        count = min(depth - start, CHUNK)
        read_factors(form, chunk, ceil_div(count, SLICE), factors)
        for k in range(count):
            own_slice = chunk + (form.slices_at + k // SLICE * form.bits * RUN_BYTES)
            level = level_of(form, own_slice + (4 * lane + k % 4), k % SLICE // 4)
            own_factors = factors + (2 * (k >> form.group_shift) * LANES + lane)
            y[start + k] = np.float32(level) * own_factors[0] + own_factors[LANES]


@inlined
def level_of(form: PanelFormat, place: Bytes, quad: int) -> int:
    """`place` is a weight's byte in its slice's first run."""
    if form.bits == 8:
        return place[quad * RUN_BYTES] & 255
    code = (place[quad // 2 * RUN_BYTES] >> (quad % 2 * 4)) & 15
    if form.table:
        return form.table[code] & 255
    num_high_bits = form.bits - 4
    if num_high_bits:
        run, lowest_bit = divmod(quad * num_high_bits, 8)
        code |= ((place[(4 + run) * RUN_BYTES] >> lowest_bit) & ((1 << num_high_bits) - 1)) << 4
    return code
