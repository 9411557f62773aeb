"""Sort a step's rows by expert, and add the experts' outputs back. Each expert is then an ordinary product.

An op's `routes` are int32s: where each expert's slots start, and where the last one's end. Its `picks` are, for
each row and rank, the slot, and then the weight as a float.
"""

import math

import numpy as np

from .functions import copy
from .jit import inlined, kernel
from .sampling import rank_top
from .simd import LANES, floats, fma, ints, load, store
from .tables import Record


@kernel
def route(op: Record, rows: int, scratch: int) -> None:
    count, top_k, starts, picks = op.width, op.top_k, ints(op.routes), ints(op.picks)
    chosen, values = ints(scratch), floats(scratch) + top_k
    for expert in range(count + 1):
        starts[expert] = 0
    for row in range(rows):
        scores = floats(op.x) + row * op.x_stride
        for padding in range(count, -(-count // LANES) * LANES):
            scores[padding] = -np.inf
        for rank in range(top_k):  # these stand if the scores are NaN
            chosen[rank] = rank
        rank_top(scores, count, top_k, chosen, values)
        total = 0.0
        for at in range(top_k if op.renormalized else count):
            total += math.exp((values[at] if op.renormalized else scores[at]) - values[0])
        for rank in range(top_k):
            picks[2 * (row * top_k + rank)] = chosen[rank]
            floats(op.picks)[2 * (row * top_k + rank) + 1] = math.exp(values[rank] - values[0]) / total
            starts[chosen[rank]] += 1
    for expert in range(count):
        starts[expert + 1] += starts[expert]
    for pick in range(rows * top_k):  # counting down from each expert's end leaves its start
        expert = picks[2 * pick]
        starts[expert] -= 1
        picks[2 * pick] = starts[expert]


@inlined
def dispatch(op: Record, pick: int) -> None:
    copy(floats(op.x) + pick // op.top_k * op.x_stride, floats(op.y) + ints(op.picks)[2 * pick] * op.y_stride, op.width)


@inlined
def combine(op: Record, row: int) -> None:
    for at in range(0, op.width, LANES):
        y = load(floats(op.residual) + (row * op.y_stride + at))
        for pick in range(row * op.top_k, (row + 1) * op.top_k):
            y = fma(
                load(floats(op.x) + (ints(op.picks)[2 * pick] * op.x_stride + at)), floats(op.picks)[2 * pick + 1], y
            )
        store(floats(op.y) + (row * op.y_stride + at), y)
