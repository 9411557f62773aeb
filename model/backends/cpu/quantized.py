"""Products of int8 weights and int16 activations.

An int8 panel is, for each group, [GROUP / 2][LANES][2] weights and then LANES float16 scales. A group's sums
are exact int32s, and groups are added in order, so here too a row's bits do not depend on its tile.
"""

import numpy as np
import torch

from redpoll.model.backends.cpu.functions import first_lanes
from redpoll.model.backends.cpu.jit import inlined, kernel
from redpoll.model.backends.cpu.simd import (
    LANES,
    Pointer,
    accumulate_pairs,
    add_scaled_tile,
    as_halves,
    as_shorts,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
)
from redpoll.model.backends.cpu.tiles import Tile, for_any_rows
from redpoll.model.quantize import GROUP, quantize

STORED_GROUP = GROUP + 2  # steps of LANES bytes


def stored_depth(depth: int) -> int:
    return -(-depth // GROUP) * STORED_GROUP


def pack_panels(panels: torch.Tensor, out: torch.Tensor) -> None:
    """From [panel, LANES, depth]."""
    values, scales = (each.unflatten(0, (-1, LANES)) for each in quantize(panels.flatten(0, 1)))
    groups = out.view(len(panels), -1, STORED_GROUP * LANES)
    groups[..., : GROUP * LANES] = values.unflatten(3, (-1, 2)).permute(0, 2, 3, 1, 4).flatten(2)
    groups[..., GROUP * LANES :] = scales.transpose(1, 2).contiguous().view(torch.int8)


@inlined
def read_column(panel: Pointer, lane: int, count: int, y: Pointer) -> None:
    for start in range(0, count, GROUP):
        group = panel + start // GROUP * STORED_GROUP * LANES
        scale = as_halves(group + GROUP * LANES)[lane]
        for k in range(min(GROUP, count - start)):
            y[start + k] = np.float32(group[(k >> 1) * 2 * LANES + 2 * lane + (k & 1)]) * scale


@kernel
def quantize_row(x: Pointer, y: Pointer, count: int, stride: int) -> None:
    """Write int16s at the start of y's row, and their scale in its last float."""
    peaks, zeros = splat(1e-30), splat(0.0)
    for at in range(0, count, LANES):
        values = first_lanes(load(x + at), count - at)
        peaks, zeros = maximum(maximum(values, 0.0 - values), peaks), zeros + values * 0.0
    scale = largest(peaks) / np.float32(32767)
    for at in range(0, count, LANES):
        store(as_shorts(y) + at, first_lanes(load(x + at), count - at) * (np.float32(1) / scale))
    y[stride - 1] = scale + total(zeros)  # NaN if any value was not finite


@kernel
def _multiply(
    zero: Tile,
    x: Pointer,
    stride: int,
    panel: Pointer,
    depth: int,
    y: Pointer,
    y_stride: int,
    ahead: Pointer,
    pace: int,
) -> None:
    """As tiles.multiply, where `depth` is the stored one."""
    for row in range(len(zero)):
        store(y + row * y_stride, 0.0)
    for group in range(depth // STORED_GROUP):
        sums, start = zero, group * STORED_GROUP
        for pair in range(GROUP // 2):
            prefetch(ahead + (start + 2 * pair) * pace)
            sums = accumulate_pairs(sums, x + (group * (GROUP // 2) + pair), stride, panel + (start + 2 * pair) * LANES)
        prefetch(ahead + (start + GROUP) * pace)
        add_scaled_tile(y, y_stride, sums, load(as_halves(panel + (start + GROUP) * LANES)))
    for row in range(len(zero)):
        store(y + row * y_stride, load(y + row * y_stride) * x[(row + 1) * stride - 1])


multiply = for_any_rows(_multiply)
