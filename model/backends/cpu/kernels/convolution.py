"""A short convolution along each sequence. A task is a strip of channels of one sequence.

A state is the last few inputs, oldest first, each padded to whole vectors.
"""

from .... import arithmetic
from ..jit import ceil_div, inlined, kernel, round_up
from ..simd.pointers import Floats
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.vectors import fma, load, store
from .functions import activate, clear, copy
from .records import Matrix, States, Step, row_of, state_in

CHANNELS = 512  # in a task


class ConvolveOp(Record):
    x: Matrix
    y: Matrix
    width: int
    num_taps: int
    taps: Matrix
    bias: Floats
    activation: int
    states: States


def state_size(num_taps: int, width: int) -> int:
    return (num_taps - 1) * arithmetic.round_up(width, LANES)


def scratch_size(num_taps: int) -> int:
    return num_taps * CHANNELS


@inlined
def count_tasks(op: ConvolveOp, step: Step) -> int:
    return step.num_sequences * ceil_div(op.width, CHANNELS)


@kernel
def convolve(op: ConvolveOp, step: Step, task: int, scratch: Floats) -> None:
    sequence, strip = divmod(task, ceil_div(op.width, CHANNELS))
    first_row = step.sequence_starts[sequence]
    start = strip * CHANNELS
    count = min(CHANNELS, op.width - start)
    num_kept = op.num_taps - 1
    state_stride = round_up(op.width, LANES)

    # A row may overwrite the source while later ones still need it.
    source = state_in(op.states, step.state_sources[sequence]) + start
    for index in range(num_kept):
        if step.positions[first_row]:
            copy(source + index * state_stride, scratch + index * CHANNELS, count)
        else:
            clear(scratch + index * CHANNELS, count)
    after_earlier = scratch + num_kept * CHANNELS

    for row in range(first_row, step.sequence_starts[sequence + 1]):
        y = row_of(op.y, row) + start
        for at in range(0, count, LANES):
            sums = load(op.bias + (start + at))
            for tap in range(op.num_taps):
                x = input_of(op, row - num_kept + tap, first_row, start, after_earlier)
                sums = fma(load(x + at), load(row_of(op.taps, tap) + (start + at)), sums)
            store(y + at, activate(sums, op.activation))
        if step.state_targets[row] >= 0:
            target = state_in(op.states, step.state_targets[row]) + start
            for index in range(num_kept):
                x = input_of(op, row + 1 - num_kept + index, first_row, start, after_earlier)
                copy(x, target + index * state_stride, count)


@inlined
def input_of(op: ConvolveOp, row: int, first_row: int, start: int, after_earlier: Floats) -> Floats:
    """A row before the sequence's first stands for an input of an earlier step."""
    return row_of(op.x, row) + start if row >= first_row else after_earlier + (row - first_row) * CHANNELS
