"""Products, with the bias, activation, gate, scale and addend after them fused in, and for a few rows the norm too."""

import triton
import triton.language as tl

from .experts import find_tile
from .functions import CLAMP_LIMIT, Tensor, activate, below
from .norm import apply_norm, moments
from .weights import load_weights

# From 64 rows on, an H100 multiplies asynchronously. If the left operand was computed, it is read from registers, and
# Triton before 3.9 lets the next trip overwrite them. So only the smallest tile may compute its left operand.
MOST_FUSED_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    out: Tensor,
    x: Tensor,
    x_rows: Tensor,  # which row of x each output row reads, or None for its own
    addend: Tensor,
    addend_rows: Tensor,  # as x_rows
    norm_scale: Tensor,
    norm_shift: Tensor,
    weight: Tensor,  # twice as wide if gated
    bias: Tensor,
    expert_picks: Tensor,  # if given, a tile's rows are some of one expert's: see experts.py
    expert_counts: Tensor,
    num_rows: int,
    norm_epsilon: float,
    scale: float,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    CODING: tl.constexpr,  # of the weight, or None
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMPS_UP: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    MAX_ROWS: tl.constexpr,  # of one expert
    PICKS_PER_ROW: tl.constexpr,  # of x
    DTYPE: tl.constexpr,  # of the product's operands
    # The tile
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tl.static_assert(ROWS <= MOST_FUSED_ROWS or (norm_scale is None and x.dtype.element_ty == DTYPE))
    WEIGHT_WIDTH: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    tile = tl.program_id(0)
    if expert_picks is not None:
        expert, tile, num_rows = find_tile(expert_counts, tile, ROWS, PADDED_EXPERTS)
        if num_rows == 0:
            return
        weight += expert.to(tl.int64) * (WEIGHT_WIDTH * WEIGHT_STRIDE)
        if bias is not None:
            bias += expert * WEIGHT_WIDTH
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_rows = rows < num_rows
    in_width = below(columns, WIDTH, COLUMNS)
    if expert_picks is not None:
        rows = tl.load(expert_picks + expert * MAX_ROWS + rows, in_rows, 0)
    if x_rows is None:
        x += rows // PICKS_PER_ROW * X_STRIDE
    else:
        x += tl.load(x_rows + rows, in_rows, 0) * X_STRIDE
    if norm_scale is not None:
        mean, inverse_deviation = moments(x, in_rows, norm_epsilon, norm_shift is not None, DEPTH)

    # A gate and its up are neighbours in one product, which leaves them in the same thread.
    HALVES: tl.constexpr = 2 if GATED else 1
    lanes = tl.program_id(1) * (HALVES * COLUMNS) + tl.arange(0, HALVES * COLUMNS)
    weight_columns = lanes // HALVES + lanes % HALVES * WIDTH
    in_weight = below(lanes, WEIGHT_WIDTH, HALVES * COLUMNS)
    weight += weight_columns.to(tl.int64) * WEIGHT_STRIDE
    y = tl.zeros((ROWS, HALVES * COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        in_depth = below(k, DEPTH, STEP)
        left = tl.load(x + k, in_rows & in_depth, 0.0)
        if norm_scale is not None:
            left = apply_norm(left, mean, inverse_deviation, norm_scale, norm_shift, k, in_depth)
        right = load_weights(weight, in_weight, start, STEP, DEPTH, CODING, DTYPE)
        y = tl.dot(left.to(DTYPE), tl.trans(right), y, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + weight_columns, in_weight, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS, 2)))
        if CLAMPS_UP:
            up = 1 + tl.where(up > CLAMP_LIMIT, CLAMP_LIMIT, tl.where(up < -CLAMP_LIMIT, -CLAMP_LIMIT, up))
        y = activate(gate, ACTIVATION) * up
    else:
        y = activate(y, ACTIVATION)
    y *= scale
    if addend is not None:
        if addend_rows is None:
            addend += rows * ADDEND_STRIDE
        else:
            addend += tl.load(addend_rows + rows, in_rows, 0) * ADDEND_STRIDE
        y += tl.load(addend + columns, in_rows & in_width, 0.0)
    tl.store(out + rows * OUT_STRIDE + columns, y, in_rows & in_width)
