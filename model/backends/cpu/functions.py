"""Functions of a vector, and of a row whose length need not be a multiple of the lanes."""

import math

import numpy as np

from ...program.builder import Activation
from .jit import inlined, kernel
from .simd import (
    LANES,
    LINE,
    Pointer,
    Vector,
    fma,
    lane_numbers,
    load,
    low_bits_as_exponent,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    total,
    where,
)

# Adding this rounds a float to an integer, and leaves that plus the exponent's bias in its lowest bits.
ROUNDER = 1.5 * 2**23 + 127
LOG2_E = math.log2(math.e)
LN2_HIGH = 355 / 512  # short, so that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH


@inlined
def exp(x: Vector) -> Vector:
    """For x up to 88. Below -64 it gives 0, which keeps slow subnormal numbers out of later sums."""
    rounded = fma(x, LOG2_E, ROUNDER)
    power = rounded - ROUNDER
    r = fma(power, -LN2_LOW, fma(power, -LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return where(x < -64.0, 0.0, series * low_bits_as_exponent(rounded))


@inlined
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.NONE.value:
        return x
    if activation == Activation.RELU.value:
        return maximum(0.0, x)
    if activation == Activation.TANH.value:
        return 2.0 / (1.0 + exp(minimum(64.0, -2.0 * x))) - 1.0
    if activation == Activation.GELU.value:  # erfc by Abramowitz and Stegun's formula 7.1.26
        t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / math.sqrt(2), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        tail = 0.5 * t * series * exp(-0.5 * x * x)
        return x * where(x < 0.0, tail, 1.0 - tail)
    # SiLU and GELU's tanh form are both x * sigmoid(slope).
    slope = x if activation == Activation.SILU.value else x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)
    return x / (1.0 + exp(minimum(64.0, 0.0 - slope)))


@inlined
def first_lanes(x: Vector, count: int) -> Vector:
    return x if count >= LANES else where(lane_numbers() < count, x, 0.0)


@inlined
def lanes_between(x: Vector, first: int, last: int, other: float) -> Vector:
    if first <= 0 and last >= LANES:
        return x
    return where(lane_numbers() < first, other, where(lane_numbers() < last, x, other))


@inlined
def prefetch_vector(x: Pointer) -> None:
    for at in range(0, LANES, LINE):
        prefetch(x + at)


@inlined
def store_first(y: Pointer, x: Vector, count: int, spare: Pointer) -> None:
    """Store at most `count` lanes: what follows may belong to another thread."""
    if count >= LANES:
        store(y, x)
    else:
        store(spare, x)
        for lane in range(count):
            y[lane] = spare[lane]


@inlined
def copy(x: Pointer, y: Pointer, count: int) -> None:
    """Copy whole vectors, enough to cover `count` floats."""
    for at in range(0, count, LANES):
        store(y + at, load(x + at))


@inlined
def multiply_channels(x: Pointer, factors: Pointer, y: Pointer, count: int) -> Pointer:
    """Write whole vectors of x times the factors to y, and return y."""
    for at in range(0, count, LANES):
        store(y + at, load(x + at) * load(factors + at))
    return y


@kernel
def normalize(x: Pointer, y: Pointer, count: int, scale: Pointer, centered: bool, shift: Pointer, eps: float) -> None:
    """Layer norm if centered, else RMS norm. It writes whole vectors."""
    mean = np.float32(0)
    if centered:
        sums = splat(0.0)
        for at in range(0, count, LANES):
            sums += first_lanes(load(x + at), count - at)
        mean = total(sums) / np.float32(count)
    squares = splat(0.0)
    for at in range(0, count, LANES):
        deviation = first_lanes(load(x + at) - mean, count - at)
        squares = fma(deviation, deviation, squares)
    factor = 1 / math.sqrt(total(squares) / count + eps)
    for at in range(0, count, LANES):
        store(y + at, fma((load(x + at) - mean) * factor, load(scale + at), load(shift + at) if centered else splat(0)))


@inlined
def average(x: Pointer, stride: int, rows: int, y: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        sums = splat(0.0)
        for row in range(rows):
            sums += load(x + (row * stride + at))
        store(y + at, sums / rows)
