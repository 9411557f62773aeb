"""What several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

from ....program import ops
from ....program.ops import Activation

Tensor: TypeAlias = tl.tensor  # inside a kernel: a pointer, a scalar or a block

BLOCK_SIZE = tl.constexpr(16)  # tokens in a block of the cache

RELU = tl.constexpr(Activation.RELU.value)
SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
TANH = tl.constexpr(Activation.TANH.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)
CLAMPED_SILU = tl.constexpr(Activation.CLAMPED_SILU.value)
CLAMPED_SLOPE = tl.constexpr(ops.CLAMPED_SLOPE)
CLAMP_LIMIT = tl.constexpr(ops.CLAMP_LIMIT)


@triton.jit
def tanh(x: Tensor) -> Tensor:
    return 2 * tl.sigmoid(2 * x) - 1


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
        x = tanh(x)
    elif ACTIVATION == SIGMOID:
        x = tl.sigmoid(x)
    elif ACTIVATION == CLAMPED_SILU:
        x = tl.where(x > CLAMP_LIMIT, CLAMP_LIMIT, x)
        x = x * tl.sigmoid(x * CLAMPED_SLOPE)
    return x


@triton.jit
def block_of(block_table: Tensor, position: Tensor, mask: Tensor) -> Tensor:
    return tl.load(block_table + position // BLOCK_SIZE, mask, 0).to(tl.int64)


@triton.jit
def below(indices: Tensor, LIMIT: tl.constexpr, COUNT: tl.constexpr) -> Tensor:
    """A mask for indices that are taken COUNT at a time. It costs nothing if none can pass the limit."""
    if LIMIT // COUNT * COUNT == LIMIT:
        mask = tl.full(indices.shape, True, tl.int1)
    else:
        mask = indices < LIMIT
    return mask
