"""Products, with the norm before them and the bias, activation, gate and residual after them fused in."""

import triton
import triton.language as tl

from ...program import int8 as quantize
from ...program.builder import Activation
from .launch import Card, Tensor

NONE, RELU, SILU, GELU, GELU_TANH, TANH = (tl.constexpr(each.value) for each in Activation)
GROUP = tl.constexpr(quantize.GROUP)
SMALL_ROWS = 16


def choose_tile(card: Card, rows: int, width: int, gated: bool, x_size: int, weight_size: int) -> dict[str, int]:
    """Depth is never split between programs, so every tile adds an output's terms in the same order."""
    if rows <= 2 * SMALL_ROWS or card.capability < 80:  # bound by memory: narrow tiles, with many loads in flight
        block_rows, columns, depth = SMALL_ROWS, 32 if gated else 64, 256 if card.capability >= 80 else 32
        narrowest = 16
    else:
        block_rows, columns, depth, narrowest = 64 if rows <= 512 else 128, 64 if gated else 128, 64, 32
    while (
        columns > narrowest and triton.cdiv(width, columns) * triton.cdiv(rows, block_rows) < 0.9 * card.num_processors
    ):
        columns //= 2
    stage_bytes = block_rows * x_size + columns * (1 + gated) * weight_size
    while 3 * depth * stage_bytes > 0.7 * card.shared_bytes and depth > 16:
        depth //= 2
    stages = min(int(0.7 * card.shared_bytes) // (depth * stage_bytes), 4)
    warps = 8 if block_rows == 128 else 4
    return {"ROWS": block_rows, "COLUMNS": columns, "STEP": depth, "num_stages": stages, "num_warps": warps}


@triton.jit
def sum_of_64(x: Tensor) -> Tensor:
    """Add up each row in fixed point. The order of a tl.sum depends on the tile's shape, and floats would show it."""
    unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20) * 2.0**-24
    return tl.sum((x * (1 / unit)).to(tl.int32), 1, keep_dims=True).to(tl.float32) * unit


@triton.jit
def load_weights(weight: Tensor, steps: Tensor, column: Tensor, k: Tensor, mask: Tensor, DEPTH: tl.constexpr) -> Tensor:
    values = tl.load(weight + column.to(tl.int64) * DEPTH + k, mask, 0)
    if steps is not None:
        step = tl.load(steps + column * ((DEPTH + GROUP - 1) // GROUP) + k // GROUP, mask, 0.0)
        values = values.to(tl.float32) * step.to(tl.float32)
    return values


@triton.jit
def activate(x: Tensor, ACTIVATION: tl.constexpr) -> Tensor:
    if ACTIVATION == RELU:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == SILU:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == GELU:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == GELU_TANH:
        x = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    out: Tensor,  # [row, OUT_STRIDE]
    x: Tensor,  # [row, X_STRIDE]
    x_rows: Tensor,  # which row of x each output row reads, or None for its own
    scale: Tensor,  # the norm's, or None
    shift: Tensor,
    weight: Tensor,  # [WIDTH, DEPTH], twice as wide if gated
    steps: Tensor,  # an int8 weight's scales, or None
    bias: Tensor,
    residual: Tensor,
    residual_rows: Tensor,
    members: Tensor,  # if given, the third axis is the expert, and these are its rows: see rows.route
    counts: Tensor,
    num_rows: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    X_SHARERS: tl.constexpr,  # how many of the members' rows read one row of x
    DTYPE: tl.constexpr,  # of the product's operands
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if members is not None:
        expert = tl.program_id(2)
        num_rows = tl.load(counts + expert)
        if tl.program_id(0) * ROWS >= num_rows:
            return
        weight += expert.to(tl.int64) * (WIDTH * DEPTH * (1 + GATED))
        if steps is not None:
            steps += expert * (WIDTH * (1 + GATED) * ((DEPTH + GROUP - 1) // GROUP))
    in_rows, in_width = rows < num_rows, columns < WIDTH
    if members is not None:
        rows = tl.load(members + expert * MOST_ROWS + rows, in_rows, 0)
    x += (rows // X_SHARERS if x_rows is None else tl.load(x_rows + rows, in_rows, 0)) * X_STRIDE

    if scale is not None:
        sums, squares = tl.zeros((ROWS, 64), tl.float32), tl.zeros((ROWS, 64), tl.float32)
        for start in tl.range(0, DEPTH, 64, loop_unroll_factor=128 // ROWS):
            at = start + tl.arange(0, 64)[None, :]
            part = tl.load(x + at, in_rows & (at < DEPTH), 0.0)
            sums, squares = sums + part, tl.fma(part, part, squares)
        variance = sum_of_64(squares) / DEPTH
        if shift is not None:
            mean = sum_of_64(sums) / DEPTH
            variance = tl.maximum(variance - mean * mean, 0.0)
        factor = tl.rsqrt(variance + epsilon)

    y, gated = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        in_depth = k < DEPTH
        left = tl.load(x + k[None, :], in_rows & in_depth[None, :], 0.0)
        if scale is not None:
            if shift is not None:
                left -= mean
            left = left * factor * tl.load(scale + k, in_depth, 0.0)[None, :]
            if shift is not None:
                left += tl.load(shift + k, in_depth, 0.0)[None, :]
        left, inside = left.to(DTYPE), in_depth[:, None] & in_width
        right = load_weights(weight, steps, columns, k[:, None], inside, DEPTH).to(DTYPE)
        y = tl.dot(left, right, y, input_precision="ieee")
        if GATED:
            right = load_weights(weight, steps, WIDTH + columns, k[:, None], inside, DEPTH).to(DTYPE)
            gated = tl.dot(left, right, gated, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + columns, in_width, 0.0)
        if GATED:
            gated += tl.load(bias + WIDTH + columns, in_width, 0.0)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= gated
    if residual is not None:
        residual += (rows if residual_rows is None else tl.load(residual_rows + rows, in_rows, 0)) * OUT_STRIDE
        y += tl.load(residual + columns, in_rows & in_width, 0.0)
    tl.store(out + rows * OUT_STRIDE + columns, y, in_rows & in_width)
