"""What several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

from ....program import int8
from ....program.ops import Activation

Tensor: TypeAlias = tl.tensor  # inside a kernel: a pointer, a scalar or a block

BLOCK_SIZE = tl.constexpr(16)  # tokens in a block of the cache
INT8_GROUP = tl.constexpr(int8.GROUP)

RELU = tl.constexpr(Activation.RELU.value)
SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
TANH = tl.constexpr(Activation.TANH.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)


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
    return x


@triton.jit
def block_of(block_table: Tensor, position: Tensor, mask: Tensor) -> Tensor:
    return tl.load(block_table + position // BLOCK_SIZE, mask, 0).to(tl.int64)


@triton.jit
def load_weights(
    weight: Tensor, weight_scales: Tensor, column: Tensor, k: Tensor, mask: Tensor, DEPTH: tl.constexpr
) -> Tensor:
    """`weight` is [column, DEPTH]. It is int8 if it has scales."""
    values = tl.load(weight + column.to(tl.int64) * DEPTH + k, mask, 0)
    if weight_scales is not None:
        NUM_GROUPS: tl.constexpr = (DEPTH + INT8_GROUP - 1) // INT8_GROUP
        scales = tl.load(weight_scales + column * NUM_GROUPS + k // INT8_GROUP, mask, 0.0)
        values = values.to(tl.float32) * scales.to(tl.float32)
    return values
