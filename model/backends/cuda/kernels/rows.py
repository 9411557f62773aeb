"""Kernels with a program for each row, and so the same order of sums in any batch.

PADDED is WIDTH, rounded up to a power of two.
"""

import triton
import triton.language as tl

from .. import coding
from .functions import BLOCK_SIZE, Tensor, activate, block_of
from .weights import load_weights

RUN = tl.constexpr(coding.RUN)


@triton.jit
def embed(
    out: Tensor,
    token_table: Tensor,
    position_table: Tensor,
    history: Tensor,  # each cache slot's token
    drawn_tokens: Tensor,  # the previous step's, DRAWN_STRIDE apart
    tokens: Tensor,
    positions: Tensor,
    table_starts: Tensor,
    block_tables: Tensor,
    DRAWN_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    TOKEN_TABLE_STRIDE: tl.constexpr,
    CODING: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    position = tl.load(positions + row)
    if position >= 0:
        if token < 0:
            token = tl.load(drawn_tokens + (-1 - token) * DRAWN_STRIDE)
        block = block_of(block_tables + tl.load(table_starts + row), position, True)
        tl.store(history + block * BLOCK_SIZE + position % BLOCK_SIZE, token)
        STEP: tl.constexpr = CHUNK if CHUNK > RUN else RUN
        start = tl.program_id(1) * STEP
        columns = start + tl.arange(0, STEP)[None, :]
        inside = columns < WIDTH
        own_token = tl.full((1,), token, tl.int64)
        own_row = token_table + own_token * TOKEN_TABLE_STRIDE
        x = load_weights(own_row, own_token < VOCAB, start, STEP, WIDTH, CODING, tl.float32)
        if position_table is not None:
            x += tl.load(position_table + position * WIDTH + columns, inside)
        tl.store(out + row * OUT_STRIDE + columns, x, inside)


@triton.jit
def elementwise(
    out: Tensor,
    x: Tensor,
    factor: Tensor,
    addend: Tensor,
    scale: float,
    ACTIVATION: tl.constexpr,
    IS_ONE_FACTOR: tl.constexpr,  # for a whole row
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """It has no sums, so a wide row is shared out: the second axis is the chunk."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    y = activate(tl.load(x + row * X_STRIDE + columns, inside, 0.0), ACTIVATION)
    if factor is not None:
        if IS_ONE_FACTOR:
            y *= tl.load(factor + row * FACTOR_STRIDE)
        else:
            y *= tl.load(factor + row * FACTOR_STRIDE + columns, inside, 0.0)
    y *= scale
    if addend is not None:
        y += tl.load(addend + row * ADDEND_STRIDE + columns, inside, 0.0)
    tl.store(out + row * OUT_STRIDE + columns, y, inside)


@triton.jit
def select(
    out: Tensor,
    x: Tensor,
    sample_rows: Tensor,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    row = tl.load(sample_rows + sample)
    tl.store(out + sample * OUT_STRIDE + columns, tl.load(x + row * X_STRIDE + columns, inside), inside)


@triton.jit
def pool(
    out: Tensor,
    x: Tensor,
    sample_rows: Tensor,  # each input's last
    positions: Tensor,
    MEAN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    last_row = tl.load(sample_rows + sample)
    length = tl.maximum(tl.load(positions + last_row), 0) + 1
    first_row = last_row + 1 - length
    count = length if MEAN else 1
    sums = tl.zeros((PADDED,), tl.float32)
    for row in range(first_row, first_row + count):
        sums += tl.load(x + row * X_STRIDE + columns, inside, 0.0)
    tl.store(out + sample * OUT_STRIDE + columns, sums / count, inside)
