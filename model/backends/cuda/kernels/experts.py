"""Choose each row's experts, and add their outputs back. In between, linear.py runs all the experts in one launch.

A pick is one row's choice of one expert, numbered row * TOP_K + rank.
"""

import triton
import triton.language as tl

from ....program import ops
from .functions import Tensor

SIGMOID_EPSILON = tl.constexpr(ops.SIGMOID_EPSILON)


@triton.jit
def route(
    scores: Tensor,
    choice_biases: Tensor,  # [expert], or None
    expert_scales: Tensor,  # [expert], or None
    shares: Tensor,  # [pick]: its weight in the row's sum
    expert_picks: Tensor,  # [expert, MAX_ROWS], in any order
    expert_counts: Tensor,
    live: Tensor,  # LIVE_STRIDE apart; negative for a row that only pads the bucket
    LIVE_STRIDE: tl.constexpr,
    SCORES_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZED: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    if tl.load(live + row * LIVE_STRIDE) >= 0:
        x = tl.load(scores + row * SCORES_STRIDE + experts, experts < NUM_EXPERTS, -float("inf"))
        if choice_biases is None:
            weights = tl.exp(x - tl.max(x))
        else:
            weights = tl.sigmoid(x)
            x = weights + tl.load(choice_biases + experts, experts < NUM_EXPERTS, 0.0)
        ranks = tl.full((PADDED_EXPERTS,), -1, tl.int32)
        for rank in range(TOP_K):
            unchosen = (ranks < 0) & (experts < NUM_EXPERTS)
            best = tl.max(tl.where(unchosen, x, -float("inf")))
            is_best = unchosen & ~(x < best)  # so that one is chosen even among NaNs
            winner = tl.min(tl.where(is_best, experts, NUM_EXPERTS))
            ranks = tl.where(experts == winner, rank, ranks)
        chosen = ranks >= 0
        picks = row * TOP_K + ranks
        if choice_biases is None:
            weights /= tl.sum(tl.where(chosen, weights, 0.0)) if RENORMALIZED else tl.sum(weights)
        elif RENORMALIZED:
            weights /= tl.sum(tl.where(chosen, weights, 0.0)) + SIGMOID_EPSILON
        if expert_scales is not None:
            weights *= tl.load(expert_scales + experts, chosen, 0.0)
        tl.store(shares + picks, weights, chosen)
        places = tl.atomic_add(expert_counts + experts, 1, chosen)
        tl.store(expert_picks + experts * MAX_ROWS + places, picks, chosen)


@triton.jit
def find_tile(expert_counts: Tensor, tile: Tensor, ROWS: tl.constexpr, PADDED_EXPERTS: tl.constexpr) -> Tensor:
    """The chosen experts' tiles lie end to end. Whose is this one, which of its tiles is it, and how many picks has it?

    Past the last tile, there are no picks.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(expert_counts + experts)
    num_tiles = tl.cdiv(counts, ROWS)
    is_before = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    return expert, tile - tl.sum(tl.where(is_before, num_tiles, 0)), tl.sum(tl.where(experts == expert, counts, 0))


@triton.jit
def combine(
    out: Tensor,
    x: Tensor,  # [pick]
    addend: Tensor,
    shares: Tensor,
    expert_counts: Tensor,  # cleared here for the next layer
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    if addend is None:
        y = tl.zeros((PADDED,), tl.float32)
    else:
        y = tl.load(addend + row * ADDEND_STRIDE + columns, inside, 0.0)
    for rank in range(TOP_K):
        pick = row * TOP_K + rank
        y += tl.load(shares + pick) * tl.load(x + pick * X_STRIDE + columns, inside, 0.0)
    tl.store(out + row * OUT_STRIDE + columns, y, inside)
    if row == 0:
        tl.store(expert_counts + tl.arange(0, PADDED_EXPERTS), 0)
