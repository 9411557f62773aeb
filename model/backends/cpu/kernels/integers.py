"""Products in integers, which a CPU does twice as fast as in floats.

Each group of GROUP values along the depth is int16s and a scale. The scales hold a group of weights to a norm
under 2**16 and a group of activations to one under 2**15, so their product fits an int32 (Cauchy-Schwarz). It is
exact, and groups are added in order, so here too a row's bits do not depend on its tile.

A panel is, for each group, [GROUP / 2][2 * LANES] high bytes and then LANES float16 scales. The low bytes lie at
the same offsets in a second plane. int8 weights have no such plane, and a rough step does not read it.

Activations are [group][row][GROUP_FLOATS]: a group's int16s, in pairs as wide as a float, and then its scale.
"""

import numpy as np

from ....program.int8 import GROUP
from ..jit import inlined, kernel
from ..simd import tiles
from ..simd.codes import SLICE, SLICE_FLOATS
from ..simd.pointers import Bytes, Floats, Ints, as_halves, as_shorts, prefetch
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.tiles import accumulate_pairs, add_scaled, join_bytes, load_tile, store_tile, zeros
from ..simd.vectors import fma, load, splat, store, total
from .codes import quantize_slice
from .functions import first_lanes, multiply_channels, normalize
from .records import Matrix, NormVectors, Step, row_of
from .tiles import STRIP, RowCount, for_any_rows

PAIRS = GROUP // 2
GROUP_FLOATS = PAIRS + 1  # that a group of activations takes, with its scale
STORED_GROUP = GROUP + 2  # runs of LANES bytes that a group takes in a panel, with its scales
LOW_STEPS = 128  # in one step of a weight's high byte
ACTIVATION_NORM = 32760  # leaves room for rounding

byte_of = inlined(tiles.byte_of)


class QuantizeOp(Record):
    """Prepares the input of the product that follows it."""

    x: Matrix
    width: int
    norm: NormVectors
    factors: Floats  # that even out the channels, or null; see outliers.py
    target_norm: int  # of each group
    for_codes: bool  # whether the product takes the int8s of codes.py instead
    order: Ints  # of those, or null for x's own
    y: Floats
    group_stride: int  # of y


@kernel
def quantize_row(op: QuantizeOp, row: int, y: Floats, group_stride: int, scratch: Floats) -> None:
    """`y` is the op's own, or one thread's private copy."""
    x = normalize(row_of(op.x, row), scratch, op.width, op.norm, 0)
    if op.factors:
        x = multiply_channels(x, op.factors, scratch, op.width)
    if op.for_codes:
        for start in range(0, op.width, SLICE):
            count = op.width - start
            values = gather(x, op.order + start, scratch + op.width, min(count, SLICE)) if op.order else x + start
            quantize_slice(values, y + (start // SLICE * group_stride + row * SLICE_FLOATS), count)
        return
    for start in range(0, op.width, GROUP):
        group = y + (start // GROUP * group_stride + row * GROUP_FLOATS)
        count = op.width - start
        if count >= GROUP:  # a constant count lets the loops be unrolled
            group[PAIRS] = quantize_group(x + start, group, GROUP, op.target_norm)
        else:
            for pair in range(PAIRS):
                group[pair] = 0
            group[PAIRS] = quantize_group(x + start, group, count, op.target_norm)


@inlined
def gather(x: Floats, places: Ints, y: Floats, count: int) -> Floats:
    for index in range(count):
        y[index] = x[places[index]]
    return y


@inlined
def quantize_group(x: Floats, y: Floats, count: int, norm: float) -> float:
    """Write `count` values as int16s of that norm, then zeros to the end of a vector, and return their scale.

    It is not finite if any value is not.
    """
    squares = splat(1e-32)
    for at in range(0, count, LANES):
        values = first_lanes(load(x + at), count - at)
        squares = fma(values, values, squares)
    scale = np.sqrt(total(squares)) * np.float32(1 / norm)
    for at in range(0, count, LANES):
        store(as_shorts(y) + at, first_lanes(load(x + at), count - at) * (np.float32(1) / scale))
    return scale


@for_any_rows
@kernel
def multiply(
    weights: Bytes,
    rows: RowCount,
    panel: int,
    depth: int,
    x: Floats,
    group_stride: int,
    y: Floats,
    ahead: Bytes,
    pace: int,
    step: Step,
) -> None:
    """As tiles.multiply, into rows that are STRIP apart. `panel` is an offset, and `depth` is as stored."""
    low_bytes = step.low_bytes
    low_pace = step.low_pace
    store_tile(y, STRIP, zeros(rows))
    for _ in range(depth // STORED_GROUP):
        sums = zeros(rows)
        for pair in range(PAIRS):
            prefetch(ahead + 2 * pair * pace)
            prefetch(ahead + 2 * pair * pace + pace)
            at = panel + 2 * pair * LANES
            sums = accumulate_pairs(sums, x + pair, GROUP_FLOATS, join_bytes(weights + at, low_bytes + at * low_pace))
        prefetch(ahead + GROUP * pace)
        prefetch(ahead + (GROUP + 1) * pace)
        scales = load(as_halves(weights + (panel + GROUP * LANES))) * (1 / LOW_STEPS)
        store_tile(y, STRIP, add_scaled(load_tile(rows, y, STRIP), sums, x + PAIRS, GROUP_FLOATS, scales))
        x += group_stride
        panel += STORED_GROUP * LANES
        ahead += STORED_GROUP * pace


@inlined
def read_column(weights: Bytes, panel: int, lane: int, count: int, y: Floats, step: Step) -> None:
    for k in range(count):
        group = panel + k // GROUP * STORED_GROUP * LANES
        pair, member = divmod(k % GROUP, 2)
        at = group + pair * 2 * LANES + byte_of(2 * lane + member)
        word = weights[at] * 256 + (step.low_bytes[at * step.low_pace] & 255)
        scales = as_halves(weights + (group + GROUP * LANES))
        y[k] = np.float32(word / 256) * scales[lane]
