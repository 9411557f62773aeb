"""Products, with the norm before them and the bias, activation, gate, scale and addend after them fused in."""

import triton
import triton.language as tl

from .functions import INT8_GROUP, Tensor, activate, load_weights

NORM_CHUNK = tl.constexpr(64)


@triton.jit
def sum_in_fixed_point(x: Tensor) -> Tensor:
    """Of each row. The order of a tl.sum depends on the tile's shape, and floats would show it."""
    unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20) * 2.0**-24
    counts = (x * (1 / unit)).to(tl.int32)
    return tl.sum(counts, 1, keep_dims=True).to(tl.float32) * unit


@triton.jit
def moments(x: Tensor, in_rows: Tensor, CENTERED: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr) -> Tensor:
    """Each row's mean and variance, or if it is not to be centered, 0 and its mean square."""
    sums = tl.zeros((ROWS, NORM_CHUNK), tl.float32)
    squares = tl.zeros((ROWS, NORM_CHUNK), tl.float32)
    for start in tl.range(0, DEPTH, NORM_CHUNK, loop_unroll_factor=128 // ROWS):
        k = start + tl.arange(0, NORM_CHUNK)[None, :]
        part = tl.load(x + k, in_rows & (k < DEPTH), 0.0)
        sums += part
        squares = tl.fma(part, part, squares)
    mean = tl.zeros((ROWS, 1), tl.float32)
    variance = sum_in_fixed_point(squares) / DEPTH
    if CENTERED:
        mean = sum_in_fixed_point(sums) / DEPTH
        variance = tl.maximum(variance - mean * mean, 0.0)
    return mean, variance


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    out: Tensor,
    x: Tensor,
    x_rows: Tensor,  # which row of x each output row reads, or None for its own
    addend: Tensor,
    addend_rows: Tensor,  # as x_rows
    norm_scale: Tensor,
    norm_shift: Tensor,
    weight: Tensor,  # [WIDTH, DEPTH], twice as wide if gated
    weight_scales: Tensor,
    bias: Tensor,
    expert_picks: Tensor,  # if given, the third axis is the expert, and these are its rows: see experts.py
    expert_counts: Tensor,
    num_rows: int,
    norm_epsilon: float,
    scale: float,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    MAX_ROWS: tl.constexpr,  # of one expert
    PICKS_PER_ROW: tl.constexpr,  # of x
    DTYPE: tl.constexpr,  # of the product's operands
    # The tile
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if expert_picks is not None:
        expert = tl.program_id(2)
        num_rows = tl.load(expert_counts + expert)
        if tl.program_id(0) * ROWS >= num_rows:
            return
        WEIGHT_WIDTH: tl.constexpr = 2 * WIDTH if GATED else WIDTH
        weight += expert.to(tl.int64) * (WEIGHT_WIDTH * DEPTH)
        if weight_scales is not None:
            weight_scales += expert * (WEIGHT_WIDTH * ((DEPTH + INT8_GROUP - 1) // INT8_GROUP))
    in_rows = rows < num_rows
    in_width = columns < WIDTH
    if expert_picks is not None:
        rows = tl.load(expert_picks + expert * MAX_ROWS + rows, in_rows, 0)
    if x_rows is None:
        x += rows // PICKS_PER_ROW * X_STRIDE
    else:
        x += tl.load(x_rows + rows, in_rows, 0) * X_STRIDE

    if norm_scale is not None:
        mean, variance = moments(x, in_rows, norm_shift is not None, DEPTH, ROWS)
        inverse_deviation = tl.rsqrt(variance + norm_epsilon)

    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)  # the second half of a gated product
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        in_depth = k < DEPTH
        left = tl.load(x + k[None, :], in_rows & in_depth[None, :], 0.0)
        if norm_scale is not None:
            if norm_shift is not None:
                left -= mean
            left = left * inverse_deviation * tl.load(norm_scale + k, in_depth, 0.0)[None, :]
            if norm_shift is not None:
                left += tl.load(norm_shift + k, in_depth, 0.0)[None, :]
        left = left.to(DTYPE)
        in_weight = in_depth[:, None] & in_width
        right = load_weights(weight, weight_scales, columns, k[:, None], in_weight, DEPTH).to(DTYPE)
        y = tl.dot(left, right, y, input_precision="ieee")
        if GATED:
            right = load_weights(weight, weight_scales, WIDTH + columns, k[:, None], in_weight, DEPTH).to(DTYPE)
            up = tl.dot(left, right, up, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + columns, in_width, 0.0)
        if GATED:
            up += tl.load(bias + WIDTH + columns, in_width, 0.0)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    y *= scale
    if addend is not None:
        if addend_rows is None:
            addend += rows * ADDEND_STRIDE
        else:
            addend += tl.load(addend_rows + rows, in_rows, 0) * ADDEND_STRIDE
        y += tl.load(addend + columns, in_rows & in_width, 0.0)
    tl.store(out + rows * OUT_STRIDE + columns, y, in_rows & in_width)
