"""Sort a step's rows by expert, and add the experts' outputs back. Each expert is then an ordinary product.

A pick is one row's choice of one expert, numbered row * top_k + rank. Each pick gets a slot, which is a row in the
experts' input and output. An expert's slots lie together.
"""

import math

import numpy as np

from ....program.ops import SIGMOID_EPSILON
from ..jit import inlined, kernel
from ..simd.pointers import Floats, Ints, as_ints
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.vectors import fma, load, splat, store
from .functions import copy, pad_to_vector, sigmoid
from .records import Matrix, row_of
from .sampling import rank_top


class Picks(Record):
    top_k: int
    slots: Ints  # [pick]
    shares: Floats  # [pick]: its weight in the row's sum


class RouteOp(Record):
    scores: Matrix
    num_experts: int
    renormalized: bool
    choice_biases: Floats  # [expert], or null
    expert_scales: Floats  # [expert], or null
    picks: Picks
    expert_starts: Ints  # each expert's first slot, then the number of slots


@kernel
def route(op: RouteOp, rows: int, scratch: Floats) -> None:
    """It is one task, for all rows."""
    top_k = op.picks.top_k
    slots = op.picks.slots  # each holds its pick's expert, until the last loop
    starts = op.expert_starts  # each holds its expert's count, and then its end
    chosen = as_ints(scratch)
    for expert in range(op.num_experts + 1):
        starts[expert] = 0

    for row in range(rows):
        scores = row_of(op.scores, row)
        shares = op.picks.shares + row * top_k
        for rank in range(top_k):  # these stand if the scores are NaN
            chosen[rank] = rank
        if op.choice_biases:
            choose_by_sigmoid(op, scores, chosen, shares, scratch + top_k)
        else:
            choose_by_softmax(op, scores, chosen, shares, scratch + top_k)
        for rank in range(top_k):
            slots[row * top_k + rank] = chosen[rank]
            starts[chosen[rank]] += 1
            if op.expert_scales:
                shares[rank] *= op.expert_scales[chosen[rank]]

    for expert in range(op.num_experts):
        starts[expert + 1] += starts[expert]
    for pick in range(rows * top_k):  # counting down from each expert's end leaves its start
        expert = slots[pick]
        starts[expert] -= 1
        slots[pick] = starts[expert]


@inlined
def choose_by_softmax(op: RouteOp, scores: Floats, chosen: Ints, shares: Floats, top_scores: Floats) -> None:
    top_k = op.picks.top_k
    pad_to_vector(scores, op.num_experts, -np.inf)
    rank_top(scores, op.num_experts, top_k, chosen, top_scores)
    in_softmax = top_scores if op.renormalized else scores
    denominator = 0.0
    for at in range(top_k if op.renormalized else op.num_experts):
        denominator += math.exp(in_softmax[at] - top_scores[0])
    for rank in range(top_k):
        shares[rank] = math.exp(top_scores[rank] - top_scores[0]) / denominator


@inlined
def choose_by_sigmoid(op: RouteOp, scores: Floats, chosen: Ints, shares: Floats, scratch: Floats) -> None:
    top_k = op.picks.top_k
    biased = scratch + top_k
    for expert in range(op.num_experts):
        biased[expert] = sigmoid(scores[expert]) + op.choice_biases[expert]
    pad_to_vector(biased, op.num_experts, -np.inf)
    rank_top(biased, op.num_experts, top_k, chosen, scratch)
    denominator = SIGMOID_EPSILON
    for rank in range(top_k):
        denominator += sigmoid(scores[chosen[rank]])
    for rank in range(top_k):
        shares[rank] = sigmoid(scores[chosen[rank]]) / (denominator if op.renormalized else 1.0)


class DispatchOp(Record):
    x: Matrix
    y: Matrix  # [slot]
    width: int
    picks: Picks


@inlined
def dispatch(op: DispatchOp, pick: int) -> None:
    copy(row_of(op.x, pick // op.picks.top_k), row_of(op.y, op.picks.slots[pick]), op.width)


class CombineOp(Record):
    x: Matrix  # [slot]
    y: Matrix
    width: int
    picks: Picks
    addend: Matrix


@inlined
def combine(op: CombineOp, row: int) -> None:
    picks = op.picks
    for at in range(0, op.width, LANES):
        y = load(row_of(op.addend, row) + at) if op.addend.start else splat(0.0)
        for pick in range(row * picks.top_k, (row + 1) * picks.top_k):
            y = fma(load(row_of(op.x, picks.slots[pick]) + at), picks.shares[pick], y)
        store(row_of(op.y, row) + at, y)
