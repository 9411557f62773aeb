"""Products with the packed weights, and lookups in them.

Weights are packed in strips of two panels. A gated product pairs a gate's panel with the one that
it multiplies, so a task, which is one strip for one block of rows, finishes its outputs alone.
"""

from typing import Any

import torch
import torch.nn.functional as F

from . import integers, tiles
from .functions import activate, first_lanes, multiply_channels
from .jit import inlined, kernel
from .simd import LANES, LINE, TILE_ROWS, Pointer, by_precision, floats, ints, load, prefetch, prefetch_to_write, store
from .tables import Record
from .tiles import STRIP

BLOCK_FLOATS = 96 * 1024  # a block of rows this large stays in the second-level cache beside a strip


def in_strips(weight: torch.Tensor, gated: bool) -> torch.Tensor:
    """[width, depth] -> [panel, LANES, depth], padded with zeros to whole strips."""
    if not gated:
        return F.pad(weight, (0, 0, 0, -len(weight) % STRIP)).unflatten(0, (-1, LANES))
    halves = F.pad(weight.unflatten(0, (2, -1)), (0, 0, 0, -(len(weight) // 2) % LANES))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 1)


def pack(weight: torch.Tensor, gated: bool, planes: torch.Tensor) -> None:
    panels = in_strips(weight, gated)
    if planes.dtype == torch.int8:
        integers.pack_panels(panels, planes)
    else:
        planes.view(panels.mT.shape).copy_(panels.mT)


@inlined
def count_strips(width: int, gated: bool) -> int:
    return -(-width // (LANES if gated else STRIP))


@inlined
def count_blocks(op: Record, rows: int) -> int:
    return -(-rows // max(BLOCK_FLOATS // op.depth, 4 * TILE_ROWS))


@inlined
def multiply_floats(rows: int, arguments: tuple[Any, ...]) -> None:
    x, stride, _, weights, panel, depth, y, ahead, pace = arguments
    tiles.multiply(rows, (x, stride, weights + panel, depth, y, STRIP, ahead, pace))


@inlined
def read_floats(step: Record, weights: Pointer, panel: int, lane: int, count: int, y: Pointer) -> None:
    for k in range(count):
        y[k] = weights[panel + k * LANES + lane]


multiply = by_precision(multiply_floats, integers.multiply)
read_column = by_precision(read_floats, integers.read_column)


@kernel
def linear(
    op: Record, step: Record, weights: Pointer, rows: int, task: int, x: Pointer, stride: int, ahead: int, sums: Pointer
) -> None:
    """Run one task, and prefetch the strip at offset `ahead` at an even pace meanwhile."""
    block, strip = divmod(task, count_strips(op.width, op.gated))
    count, blocks = -(-rows // TILE_ROWS), count_blocks(op, rows)
    first, last = count * block // blocks, count * (block + 1) // blocks
    start = ints(op.routes)[0] if op.routes else 0
    planes = 1 + step.low_pace  # they are prefetched by turns, because one stream is read faster than two
    pace = planes * -(-LANES // max(last - first, 1))
    for tile in range(first, last):
        row = start + rows * tile // count
        height, inputs = start + rows * (tile + 1) // count - row, x + row * op.x_stride
        prefetch_outputs(op, row, height, strip)
        for side in range(2):
            turn, plane = (tile - first, side) if planes == 2 else (2 * (tile - first) + side, 0)
            later = weights + (plane * step.plane_size + ahead + turn * pace * op.depth)
            panel, y = op.weight + (2 * strip + side) * LANES * op.depth, sums + side * LANES
            multiply(weights, (height, (inputs, stride, step, weights, panel, op.depth, y, later, pace)))
        finish(op, sums, row, height, strip)


@inlined
def prefetch_outputs(op: Record, first_row: int, rows: int, strip: int) -> None:
    """Another core often holds these lines."""
    width = LANES if op.gated else STRIP
    for row in range(first_row, first_row + rows):
        for at in range(row * op.y_stride + strip * width, row * op.y_stride + (strip + 1) * width, LINE):
            prefetch_to_write(floats(op.y) + at)
            if op.residual:
                prefetch(floats(op.residual) + at)


@kernel
def finish(op: Record, sums: Pointer, first_row: int, rows: int, strip: int) -> None:
    """Apply the bias, activation, gate and residual to a tile's sums."""
    bias = floats(op.bias) + strip * STRIP
    for row in range(rows):
        for side in range(1 if op.gated else 2):
            y = activate(load(sums + (row * STRIP + side * LANES)) + load(bias + side * LANES), op.activation)
            if op.gated:
                y *= load(sums + (row * STRIP + LANES)) + load(bias + LANES)
            at = (first_row + row) * op.y_stride + (strip if op.gated else 2 * strip + side) * LANES
            if op.residual:
                y += load(floats(op.residual) + at)
            store(floats(op.y) + at, y)


@kernel
def embed(op: Record, step: Record, weights: Pointer, row: int) -> None:
    """Look up a row's token, which is a column of the packed weights, and note it in the cache."""
    token, position = ints(step.tokens)[row], ints(step.positions)[row]
    block = ints(step.block_tables)[ints(step.table_starts)[row] + position // LANES]
    ints(step.history)[block * LANES + position % LANES] = token
    y = floats(op.y) + row * op.y_stride
    read_column(weights, (step, weights, op.weight + token // LANES * LANES * op.depth, token % LANES, op.width, y))
    if op.factors:
        multiply_channels(y, floats(op.factors), y, op.width)
    if op.positions:
        for at in range(0, op.width, LANES):
            store(
                y + at,
                load(y + at) + first_lanes(load(floats(op.positions) + (position * op.width + at)), op.width - at),
            )
