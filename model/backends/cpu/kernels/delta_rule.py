"""The gated delta rule. A task is one value head of one sequence.

No column of a state depends on another. So it lies in panels of [padded key_size][LANES], and each panel goes through
a few rows while it is in the nearest cache.
"""

import math

import numpy as np

from .... import arithmetic
from ....program.ops import UNIT_EPSILON
from ..jit import inlined, kernel, round_up
from ..simd.pointers import Floats, Ints
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.vectors import fma, load, splat, store, total
from .functions import (
    EXP_RANGE,
    clear,
    first_lanes,
    normalize,
    prefetch_vector,
    sigmoid,
    store_first,
    times_sigmoid,
)
from .records import Matrix, NormVectors, States, Step, row_of, state_in

ROWS_AT_ONCE = 12

# In scratch, a row is these numbers in one vector, then its key, its query and its output.
DECAY = 0
STRENGTH = 1
OVERLAP = 2  # query @ key


class DeltaRuleOp(Record):
    queries: Matrix
    keys: Matrix
    values: Matrix
    gates: Matrix
    strengths: Matrix
    intervals: Matrix
    y: Matrix
    num_heads: int
    key_size: int
    value_size: int
    key_heads: Ints  # [head]
    decay_rates: Floats
    interval_biases: Floats
    norm: NormVectors
    states: States


def head_state_size(key_size: int, value_size: int) -> int:
    return arithmetic.round_up(key_size, LANES) * arithmetic.round_up(value_size, LANES)


def scratch_size(key_size: int, value_size: int) -> int:
    return LANES + head_state_size(key_size, value_size) + ROWS_AT_ONCE * (4 * LANES + 2 * key_size + value_size)


@kernel
def scan(op: DeltaRuleOp, step: Step, task: int, scratch: Floats) -> None:
    sequence, head = divmod(task, op.num_heads)
    first_row = step.sequence_starts[sequence]
    end_row = step.sequence_starts[sequence + 1]
    depth = round_up(op.key_size, LANES)
    width = round_up(op.value_size, LANES)
    head_at = head * depth * width
    output_at = LANES + 2 * depth
    row_stride = output_at + width
    spare = scratch
    unsaved = spare + LANES  # the state after a row that has no target
    rows = unsaved + depth * width

    state = state_in(op.states, step.state_sources[sequence]) + head_at
    if step.positions[first_row] == 0:
        state = unsaved
        clear(state, depth * width)

    for start in range(first_row, end_row, ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, end_row)
        for row in range(start, end):
            prepare_row(op, row, head, rows + (row - start) * row_stride, depth)
        before = state
        for column in range(0, width, LANES):
            state = before
            for row in range(start, end):
                target = step.state_targets[row]
                after = state_in(op.states, target) + head_at if target >= 0 else unsaved
                own = rows + (row - start) * row_stride
                values = row_of(op.values, row) + (head * op.value_size + column)
                update_panel(state + column * depth, after + column * depth, depth, own, values, output_at + column)
                state = after
        for row in range(start, end):
            finish_row(op, row, head, rows + ((row - start) * row_stride + output_at), spare)


@inlined
def prepare_row(op: DeltaRuleOp, row: int, head: int, own: Floats, depth: int) -> None:
    key = own + LANES
    query = key + depth
    start = op.key_heads[head] * op.key_size
    scale_to_length(row_of(op.keys, row) + start, key, op.key_size, 1.0)
    scale_to_length(row_of(op.queries, row) + start, query, op.key_size, 1 / math.sqrt(op.key_size))
    products = splat(0.0)
    for at in range(0, depth, LANES):
        products = fma(load(key + at), load(query + at), products)
    own[OVERLAP] = total(products)

    interval = row_of(op.intervals, row)[head] + op.interval_biases[head]
    softplus = math.log1p(math.exp(-abs(interval))) + (interval + abs(interval)) / 2
    exponent = op.decay_rates[head] * softplus
    own[DECAY] = 0.0 if exponent > EXP_RANGE else math.exp(-exponent)  # subnormal numbers are slow
    own[STRENGTH] = sigmoid(row_of(op.strengths, row)[head])


@inlined
def scale_to_length(x: Floats, y: Floats, size: int, length: float) -> None:
    """The rest of y's last vector becomes zeros."""
    squares = splat(0.0)
    for at in range(0, size, LANES):
        part = first_lanes(load(x + at), size - at)
        squares = fma(part, part, squares)
    factor = np.float32(length / math.sqrt(total(squares) + UNIT_EPSILON))
    for at in range(0, size, LANES):
        store(y + at, first_lanes(load(x + at), size - at) * factor)


@inlined
def update_panel(before: Floats, after: Floats, depth: int, own: Floats, values: Floats, output_at: int) -> None:
    """The query reads the old state along with the key, and its result is then corrected for the change."""
    key = own + LANES
    query = key + depth
    # Even and odd rows are summed apart, so that no sum waits for its last term.
    even_by_key = odd_by_key = even_by_query = odd_by_query = splat(0.0)
    for k in range(0, depth, 2):
        even = load(before + k * LANES)
        odd = load(before + (k + 1) * LANES)
        even_by_key = fma(even, key[k], even_by_key)
        odd_by_key = fma(odd, key[k + 1], odd_by_key)
        even_by_query = fma(even, query[k], even_by_query)
        odd_by_query = fma(odd, query[k + 1], odd_by_query)

    decay = own[DECAY]
    change = (load(values) - (even_by_key + odd_by_key) * decay) * own[STRENGTH]
    store(own + output_at, fma(change, own[OVERLAP], (even_by_query + odd_by_query) * decay))
    for k in range(depth):
        prefetch_vector(before + (depth + k) * LANES)
        store(after + k * LANES, fma(change, key[k], load(before + k * LANES) * decay))


@inlined
def finish_row(op: DeltaRuleOp, row: int, head: int, output: Floats, spare: Floats) -> None:
    size = op.value_size
    normalize(output, output, size, op.norm, 0)
    gates = row_of(op.gates, row) + head * size
    y = row_of(op.y, row) + head * size
    for at in range(0, size, LANES):
        gate = load(gates + at)
        store_first(y + at, load(output + at) * times_sigmoid(gate, gate), size - at, spare)
