"""Products with the packed weights, and lookups in them.

Weights are packed in strips of two panels. A gated product pairs a gate's panel with the one that
it multiplies, so a task, which is one strip for one block of rows, finishes its outputs alone.
"""

from ....program.ops import CLAMP_LIMIT
from ..jit import ceil_div, inlined, kernel
from ..simd.pointers import Floats, Ints, Pointer, by_precision, only_with_codes, prefetch, prefetch_to_write
from ..simd.records import Record
from ..simd.target import LANES, LINE, TILE_ROWS
from ..simd.vectors import load, maximum, minimum, store
from . import codes, integers, tiles
from .functions import activate, multiply_channels
from .records import Matrix, Step, block_table_of, row_of, slot_of
from .tiles import STRIP


class PackedWeight(Record):
    offset: int  # among all the packed weights
    depth: int  # as stored, unless it is coded
    num_strips: int
    coded: codes.CodedPanels


class LinearOp(Record):
    weight: PackedWeight
    plane_size: int  # from a weight's high byte to its low one
    rows_per_block: int
    x: Matrix
    tile_stride: int  # within a tile of x: between rows in floats, and between groups in integers
    y: Matrix
    bias: Floats  # in the order of the strips
    activation: int
    gated: bool
    scale: float
    addend: Matrix
    clamps_up: bool = False


@inlined
def multiply_floats(
    weights: Floats,
    rows: int,
    panel: int,
    depth: int,
    x: Floats,
    row_stride: int,
    y: Floats,
    ahead: Floats,
    pace: int,
    step: Step,
) -> None:
    tiles.multiply(weights + panel, rows, depth, x, row_stride, y, STRIP, ahead, pace)


multiply = by_precision(multiply_floats, integers.multiply)
multiply_codes = only_with_codes(codes.multiply)


@inlined
def count_tasks(op: LinearOp, rows: int) -> int:
    return op.weight.num_strips * ceil_div(rows, op.rows_per_block)


@inlined
def strip_offset(op: LinearOp, task: int) -> int:
    if op.weight.coded.starts:
        return op.weight.coded.starts[task % op.weight.num_strips * 2]
    return op.weight.offset + task % op.weight.num_strips * STRIP * op.weight.depth


@kernel
def linear(
    op: LinearOp,
    step: Step,
    weights: Pointer,
    task: int,
    first_row: int,
    rows: int,
    x: Floats,
    tile_stride: int,
    next_strip: int,
    sums: Floats,
) -> None:
    """Run one task, and prefetch the strip at offset `next_strip` at an even pace meanwhile.

    `x` and `tile_stride` are the op's own, or those of one thread's private copy.
    """
    depth = op.weight.depth
    block, strip = divmod(task, op.weight.num_strips)
    num_blocks = ceil_div(rows, op.rows_per_block)
    num_tiles = ceil_div(rows, TILE_ROWS)
    first_tile = num_tiles * block // num_blocks
    end_tile = num_tiles * (block + 1) // num_blocks
    if op.weight.coded.starts:
        row = first_row + rows * first_tile // num_tiles
        height = first_row + rows * end_tile // num_tiles - row
        inputs = x + row * op.x.stride
        factors = sums + codes.MOST_BLOCK_ROWS * STRIP
        prefetch_outputs(op, row, min(height, TILE_ROWS), strip)
        multiply_codes(weights, op.weight.coded, strip, depth, height, inputs, tile_stride, sums, next_strip, factors)
        finish(op, sums, row, height, strip)
        return

    num_planes = 1 + step.low_pace
    pace = num_planes * ceil_div(LANES, max(end_tile - first_tile, 1))
    for tile in range(first_tile, end_tile):
        row = first_row + rows * tile // num_tiles  # the rows are dealt out evenly
        height = first_row + rows * (tile + 1) // num_tiles - row
        inputs = x + row * op.x.stride
        prefetch_outputs(op, row, height, strip)
        for side in range(2):
            # Two planes are prefetched by turns, because one stream is read faster than two.
            turn = tile - first_tile if num_planes == 2 else 2 * (tile - first_tile) + side
            plane = side if num_planes == 2 else 0
            ahead = weights + (plane * op.plane_size + next_strip + turn * pace * depth)
            panel = op.weight.offset + (2 * strip + side) * LANES * depth
            multiply(weights, height, panel, depth, inputs, tile_stride, sums + side * LANES, ahead, pace, step)
        finish(op, sums, row, height, strip)


@inlined
def prefetch_outputs(op: LinearOp, first_row: int, rows: int, strip: int) -> None:
    """Another core often holds these lines."""
    width = LANES if op.gated else STRIP
    for row in range(first_row, first_row + rows):
        for column in range(strip * width, (strip + 1) * width, LINE):
            prefetch_to_write(row_of(op.y, row) + column)
            if op.addend.start:
                prefetch(row_of(op.addend, row) + column)


@kernel
def finish(op: LinearOp, sums: Floats, first_row: int, rows: int, strip: int) -> None:
    """Apply the bias, activation, gate, scale and addend to a tile's sums."""
    bias = op.bias + strip * STRIP
    num_panels = 1 if op.gated else 2  # of output
    for row in range(rows):
        row_sums = sums + row * STRIP
        for side in range(num_panels):
            y = activate(load(row_sums + side * LANES) + load(bias + side * LANES), op.activation)
            if op.gated:
                up = load(row_sums + LANES) + load(bias + LANES)
                y *= minimum(CLAMP_LIMIT, maximum(-CLAMP_LIMIT, up)) + 1.0 if op.clamps_up else up
            y *= op.scale
            column = (num_panels * strip + side) * LANES
            if op.addend.start:
                y += load(row_of(op.addend, first_row + row) + column)
            store(row_of(op.y, first_row + row) + column, y)


class EmbedOp(Record):
    table: PackedWeight
    factors: Floats  # that its channels were divided by, or null; see outliers.py
    positions: Matrix  # null if the model has no such table
    history: Ints  # each cache slot's token
    y: Matrix
    width: int


@inlined
def read_float_column(weights: Floats, panel: int, lane: int, count: int, y: Floats, step: Step) -> None:
    for k in range(count):
        y[k] = weights[panel + k * LANES + lane]


read_column = by_precision(read_float_column, integers.read_column)
read_coded_column = only_with_codes(codes.read_column)


@kernel
def embed(op: EmbedOp, step: Step, weights: Pointer, row: int, scratch: Floats) -> None:
    """Look up a row's token, which is a column of the packed weights, and note it in the cache."""
    token = step.tokens[row]
    position = step.positions[row]
    op.history[slot_of(block_table_of(step, row), position)] = token

    y = row_of(op.y, row)
    if op.table.coded.starts:
        read_coded_column(weights, op.table.coded, token, op.width, y, scratch)
    else:
        panel, lane = divmod(token, LANES)
        read_column(weights, op.table.offset + panel * LANES * op.table.depth, lane, op.width, y, step)
    if op.factors:
        multiply_channels(y, op.factors, y, op.width)
    if op.positions.start:
        for at in range(0, op.width, LANES):
            store(y + at, load(y + at) + load(row_of(op.positions, position) + at))
