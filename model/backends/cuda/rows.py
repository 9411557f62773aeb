"""Kernels with a program for each row, and so the same order of sums in any batch."""

import triton
import triton.language as tl

from .launch import Tensor


@triton.jit
def normalize(
    out: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    start, at = tl.program_id(0) * STRIDE, tl.arange(0, PADDED)
    y = tl.load(x + start + at, at < WIDTH, 0.0).to(tl.float32)
    if shift is not None:
        y = tl.where(at < WIDTH, y - tl.sum(y) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + epsilon) * tl.load(scale + at, at < WIDTH, 0.0)
    if shift is not None:
        y += tl.load(shift + at, at < WIDTH, 0.0)
    tl.store(out + start + at, y, at < WIDTH)


@triton.jit
def pool(
    out: Tensor,
    x: Tensor,
    sample_rows: Tensor,  # each input's last
    positions: Tensor,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    last, at = tl.load(sample_rows + tl.program_id(0)), tl.arange(0, PADDED)
    position = tl.maximum(tl.load(positions + last), 0)
    count, sums = position * MEAN + 1, tl.zeros((PADDED,), tl.float32)
    for row in range(last - position, last - position + count):
        sums += tl.load(x + row * STRIDE + at, at < WIDTH, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0) * STRIDE + at, sums / count, at < WIDTH)


@triton.jit
def route(
    scores: Tensor,
    shares: Tensor,  # [row, TOP_K]
    members: Tensor,  # [expert, MOST_ROWS]: row * TOP_K + rank, in any order
    counts: Tensor,
    live: Tensor,  # negative, every LIVE_STRIDE, for a row that only pads the bucket
    LIVE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZED: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, PADDED)
    if tl.load(live + row * LIVE_STRIDE) >= 0:
        x = tl.load(scores + row * STRIDE + at, at < WIDTH, -float("inf"))
        weights, ranks = tl.exp(x - tl.max(x)), tl.full((PADDED,), -1, tl.int32)
        for rank in range(TOP_K):
            left = (ranks < 0) & (at < WIDTH)
            best = tl.max(tl.where(left, x, -float("inf")))
            ranks = tl.where(at == tl.min(tl.where(left & ~(x < best), at, WIDTH)), rank, ranks)  # even among NaNs
        chosen = ranks >= 0
        total = tl.sum(tl.where(chosen, weights, 0.0)) if RENORMALIZED else tl.sum(weights)
        tl.store(shares + row * TOP_K + ranks, weights / total, chosen)
        tl.store(members + at * MOST_ROWS + tl.atomic_add(counts + at, 1, chosen), row * TOP_K + ranks, chosen)


@triton.jit
def combine(
    out: Tensor,
    x: Tensor,  # [row * TOP_K + rank]
    residual: Tensor,
    shares: Tensor,
    counts: Tensor,  # cleared for the next layer
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, PADDED)
    y = tl.load(residual + row * STRIDE + at, at < WIDTH, 0.0)
    for rank in range(TOP_K):
        pick = row * TOP_K + rank
        y += tl.load(shares + pick) * tl.load(x + pick * STRIDE + at, at < WIDTH, 0.0)
    tl.store(out + row * STRIDE + at, y, at < WIDTH)
    tl.store(counts + tl.arange(0, EXPERTS), 0, (tl.arange(0, EXPERTS) >= 0) & (row == 0))
