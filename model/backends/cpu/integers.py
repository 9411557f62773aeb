"""Products in integers, which a CPU does twice as fast as in floats.

Each group of GROUP values along the depth is int16s and a scale. The scales hold a group of weights to a norm
under 2**16 and a group of activations to one under 2**15, so their product fits an int32 (Cauchy-Schwarz). It is
exact, and groups are added in order, so here too a row's bits do not depend on its tile.

A panel is, for each group, [GROUP / 2][2 * LANES] high bytes and then LANES float16 scales. The low bytes lie at
the same offsets in a second plane. int8 weights have no such plane, and a rough step does not read it.
"""

import numpy as np
import torch

from ...program.int8 import GROUP, in_groups, quantize
from .functions import first_lanes, multiply_channels, normalize
from .jit import inlined, kernel
from .simd import (
    LANES,
    Pointer,
    accumulate_pairs,
    add_scaled,
    as_bytes,
    as_halves,
    as_shorts,
    byte_of,
    floats,
    fma,
    join_bytes,
    load,
    load_tile,
    prefetch,
    splat,
    store,
    store_tile,
    total,
    zeros,
)
from .tables import Record
from .tiles import STRIP, Rows, for_any_rows

PAIRS = GROUP // 2
STORED_GROUP = GROUP + 2  # steps of LANES bytes
RECORD = PAIRS + 1  # floats that a row's group of activations takes, with its scale
LOW_STEPS = 128  # in one step of a weight's high byte
WEIGHT_NORM = 507  # in high steps; it leaves room for a rough step's error
ACTIVATION_NORM = 32760  # leaves room for rounding
FEW_ROWS = 8  # each thread quantizes this many for itself sooner than it could wait for the others
PANELS_AT_ONCE = 8  # while packing, so that the copies stay in the cache

find_byte = inlined(byte_of)


def stored_depth(depth: int) -> int:
    return -(-depth // GROUP) * STORED_GROUP


def to_words(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `quantize`, but to int16s whose high bytes are in steps of the scale."""
    groups = in_groups(weight)
    least = torch.maximum(groups.abs().amax(2) / 127, torch.linalg.vector_norm(groups, dim=2) / WEIGHT_NORM)
    scales = (least * 1.001 + 2**-24).half()  # never rounded down
    return (groups * (LOW_STEPS / scales.float())[..., None]).round_().to(torch.int16) * 2, scales


def pack_panels(panels: torch.Tensor, out: torch.Tensor) -> None:
    """From [panel, LANES, depth] to one plane or two."""
    planes = out.unflatten(1, (len(panels), -1, STORED_GROUP * LANES))
    for some, into in zip(panels.split(PANELS_AT_ONCE), planes.split(PANELS_AT_ONCE, 1), strict=True):
        values, scales = (to_words if len(planes) == 2 else quantize)(some.flatten(0, 1))
        # [panel, half, quad, lane, group, pair] -> [panel, group, pair, quad, half, lane], which is `byte_of`
        pairs = values.view(torch.int32 if len(planes) == 2 else torch.int16)
        pairs = pairs.view(len(some), 2, -1, 4, *pairs.shape[1:]).permute(0, 4, 5, 2, 1, 3)
        values = pairs.flatten(2).contiguous().view(values.dtype)
        for plane, shift in zip(into, (8, 0)[-len(planes) :], strict=True):
            plane[..., : GROUP * LANES] = values >> shift
        by_group = scales.view(len(some), LANES, -1).mT.flatten()
        into[0, ..., GROUP * LANES :] = by_group.view(torch.int8).view(len(some), -1, 2 * LANES)


@inlined
def read_column(step: Record, weights: Pointer, panel: int, lane: int, count: int, y: Pointer) -> None:
    for k in range(count):
        start = panel + k // GROUP * STORED_GROUP * LANES
        at = start + k % GROUP // 2 * 2 * LANES + find_byte(2 * lane + k % 2)
        word = weights[at] * 256 + (as_bytes(step.low_bytes)[at * step.low_pace] & 255)
        y[k] = np.float32(word / 256) * as_halves(weights + (start + GROUP * LANES))[lane]


@inlined
def quantize_group(x: Pointer, y: Pointer, count: int, norm: float) -> float:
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


@kernel
def quantize_row(op: Record, step: Record, row: int, y: Pointer, group_stride: int, spare: Pointer) -> None:
    """Write a row of a product's input, normed if the op has a norm, into y: [group][row][RECORD]."""
    x = floats(op.x) + row * op.x_stride
    if op.scale:
        normalize(x, spare, op.width, floats(op.scale), op.shift != 0, floats(op.shift), op.epsilon)
        x = spare
    if op.factors:
        x = multiply_channels(x, floats(op.factors), spare, op.width)
    for start in range(0, op.width, GROUP):
        record, count = y + (start // GROUP * group_stride + row * RECORD), op.width - start
        if count >= GROUP:
            record[PAIRS] = quantize_group(x + start, record, GROUP, step.activation_norm)
        else:
            for pair in range(PAIRS):
                record[pair] = 0
            record[PAIRS] = quantize_group(x + start, record, count, step.activation_norm)


@kernel
def _multiply(
    rows: Rows,
    x: Pointer,
    stride: int,
    step: Record,
    weights: Pointer,
    panel: int,
    depth: int,
    y: Pointer,
    ahead: Pointer,
    pace: int,
) -> None:
    """As tiles.multiply. Groups of x are `stride` apart, `panel` is an offset, and `depth` is as stored."""
    low_bytes, low_pace = as_bytes(step.low_bytes), step.low_pace
    store_tile(y, STRIP, zeros(rows))
    for _ in range(depth // STORED_GROUP):
        sums = zeros(rows)
        for pair in range(PAIRS):
            at, later = panel + 2 * pair * LANES, ahead + 2 * pair * pace
            prefetch(later)
            prefetch(later + pace)
            sums = accumulate_pairs(sums, x + pair, RECORD, join_bytes(weights + at, low_bytes + at * low_pace))
        prefetch(ahead + GROUP * pace)
        prefetch(ahead + (GROUP + 1) * pace)
        scales = load(as_halves(weights + (panel + GROUP * LANES))) * (1 / LOW_STEPS)
        store_tile(y, STRIP, add_scaled(load_tile(zeros(rows), y, STRIP), sums, x + PAIRS, RECORD, scales))
        x, panel, ahead = x + stride, panel + STORED_GROUP * LANES, ahead + STORED_GROUP * pace


multiply = for_any_rows(_multiply)
