"""RMS norm and layer norm: inside a product of a few rows, or as a kernel of their own, with the same bits."""

import triton
import triton.language as tl

from .functions import Tensor, below

LANES = tl.constexpr(64)  # each sums its own columns in order, whatever the tile


@triton.jit
def sum_in_fixed_point(x: Tensor) -> Tensor:
    """Of each row. The order of a tl.sum depends on the tile's shape, and floats would show it."""
    unit = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20) * 2.0**-24
    counts = (x * (1 / unit)).to(tl.int32)
    return tl.sum(counts, 1, keep_dims=True).to(tl.float32) * unit


@triton.jit
def moments(x: Tensor, in_rows: Tensor, epsilon: Tensor, CENTERED: tl.constexpr, WIDTH: tl.constexpr) -> Tensor:
    """Each row's mean, or 0 if it is not to be centered, and the inverse of its deviation from that."""
    ROWS: tl.constexpr = x.shape[0]
    sums = tl.zeros((ROWS, LANES), tl.float32)
    squares = tl.zeros((ROWS, LANES), tl.float32)
    for start in tl.range(0, WIDTH, LANES, loop_unroll_factor=32 if ROWS < 16 else 8):
        columns = start + tl.arange(0, LANES)[None, :]
        part = tl.load(x + columns, in_rows & below(columns, WIDTH, LANES), 0.0)
        sums += part
        squares = tl.fma(part, part, squares)
    mean = tl.zeros((ROWS, 1), tl.float32)
    variance = sum_in_fixed_point(squares) / WIDTH
    if CENTERED:
        mean = sum_in_fixed_point(sums) / WIDTH
        variance = tl.maximum(variance - mean * mean, 0.0)
    return mean, tl.rsqrt(variance + epsilon)


@triton.jit
def apply_norm(
    x: Tensor, mean: Tensor, inverse_deviation: Tensor, scale: Tensor, shift: Tensor, columns: Tensor, inside: Tensor
) -> Tensor:
    if shift is not None:
        x -= mean
    x = x * inverse_deviation * tl.load(scale + columns, inside, 0.0)
    if shift is not None:
        x += tl.load(shift + columns, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def normalize(
    out: Tensor,
    x: Tensor,
    x_rows: Tensor,  # which row of x each output row reads, or None for its own
    x_columns: Tensor,  # likewise
    addend: Tensor,
    norm_scale: Tensor,  # or None, only to convert x to the type of `out`
    norm_shift: Tensor,
    norm_epsilon: float,
    num_rows: int,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    in_rows = rows < num_rows
    in_width = columns < WIDTH
    if x_rows is None:
        x += rows * X_STRIDE
    else:
        x += tl.load(x_rows + rows, in_rows, 0) * X_STRIDE
    sources = columns if x_columns is None else tl.load(x_columns + columns, in_width, 0)
    y = tl.load(x + sources, in_rows & in_width, 0.0)
    if norm_scale is not None:
        mean, inverse_deviation = moments(x, in_rows, norm_epsilon, norm_shift is not None, WIDTH)
        y = apply_norm(y, mean, inverse_deviation, norm_scale, norm_shift, sources, in_width)
    if addend is not None:
        y += tl.load(addend + rows * ADDEND_STRIDE + columns, in_rows & in_width, 0.0)
    tl.store(out + rows * OUT_STRIDE + columns, y, in_rows & in_width)
