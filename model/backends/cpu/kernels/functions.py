"""Functions of a vector, and of a row whose length need not be a multiple of the lanes."""

import math

import numpy as np

from ....program.ops import CLAMP_LIMIT, CLAMPED_SLOPE, Activation
from ..jit import inlined, kernel
from ..simd.pointers import Floats, Pointer, prefetch
from ..simd.target import LANES, LINE
from ..simd.vectors import (
    Vector,
    fma,
    lane_numbers,
    load,
    low_bits_as_exponent,
    maximum,
    minimum,
    splat,
    store,
    total,
    where,
)
from .records import NormVectors

# Adding this rounds a float to an integer, and leaves that plus the exponent's bias in its lowest bits.
ROUNDER = 1.5 * 2**23 + 127
LOG2_E = math.log2(math.e)
LN2_HIGH = 355 / 512  # short, so that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
EXP_RANGE = 64.0


@inlined
def exp(x: Vector) -> Vector:
    """For x up to 88. Below -EXP_RANGE it gives 0, which keeps slow subnormal numbers out of later sums."""
    rounded = fma(x, LOG2_E, ROUNDER)
    power = rounded - ROUNDER
    rest = fma(power, -LN2_LOW, fma(power, -LN2_HIGH, x))  # x = power * ln(2) + rest
    series = fma(rest, 1 / 720, 1 / 120)  # Taylor's, by Horner's rule
    series = fma(series, rest, 1 / 24)
    series = fma(series, rest, 1 / 6)
    series = fma(series, rest, 0.5)
    series = fma(series, rest, 1.0)
    series = fma(series, rest, 1.0)
    return where(x < -EXP_RANGE, 0.0, series * low_bits_as_exponent(rounded))


@inlined
def times_sigmoid(factor: Vector, x: Vector) -> Vector:
    return factor / (1.0 + exp(minimum(EXP_RANGE, 0.0 - x)))


@inlined
def tanh(x: Vector) -> Vector:
    return times_sigmoid(splat(2.0), 2.0 * x) - 1.0


@inlined
def gelu(x: Vector) -> Vector:
    """With erfc by Abramowitz and Stegun's formula 7.1.26."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / math.sqrt(2), 1.0)
    series = fma(t, 1.061405429, -1.453152027)
    series = fma(series, t, 1.421413741)
    series = fma(series, t, -0.284496736)
    series = fma(series, t, 0.254829592)
    tail = 0.5 * t * series * exp(-0.5 * x * x)
    return x * where(x < 0.0, tail, 1.0 - tail)


@inlined
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.NONE.value:
        return x
    if activation == Activation.SILU.value:
        return times_sigmoid(x, x)
    if activation == Activation.GELU_TANH.value:
        return times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
    if activation == Activation.GELU.value:
        return gelu(x)
    if activation == Activation.RELU.value:
        return maximum(0.0, x)
    if activation == Activation.TANH.value:
        return tanh(x)
    if activation == Activation.CLAMPED_SILU.value:
        clamped = minimum(CLAMP_LIMIT, x)
        return times_sigmoid(clamped, clamped * CLAMPED_SLOPE)
    return times_sigmoid(splat(1.0), x)


@inlined
def first_lanes(x: Vector, count: int) -> Vector:
    """The others become 0."""
    return x if count >= LANES else where(lane_numbers() < count, x, 0.0)


@inlined
def lanes_between(x: Vector, begin: int, end: int, other: float) -> Vector:
    if begin <= 0 and end >= LANES:
        return x
    return where(lane_numbers() < begin, other, where(lane_numbers() < end, x, other))


@inlined
def prefetch_vector(x: Pointer) -> None:
    for at in range(0, LANES, LINE):
        prefetch(x + at)


@inlined
def store_first(y: Floats, x: Vector, count: int, spare: Floats) -> None:
    """Store at most `count` lanes: what follows may belong to another thread."""
    if count >= LANES:
        store(y, x)
    else:
        store(spare, x)
        for lane in range(count):
            y[lane] = spare[lane]


@inlined
def copy(x: Floats, y: Floats, count: int) -> None:
    """Copy whole vectors, enough to cover `count` floats."""
    for at in range(0, count, LANES):
        store(y + at, load(x + at))


@inlined
def clear(y: Floats, count: int) -> None:
    """Whole vectors, as `copy` writes."""
    for at in range(0, count, LANES):
        store(y + at, splat(0.0))


@inlined
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@inlined
def pad_to_vector(x: Floats, count: int, value: float) -> None:
    """Fill what is left of a row's last vector."""
    for at in range(count, count + -count % LANES):
        x[at] = value


@inlined
def multiply_channels(x: Floats, factors: Floats, y: Floats, count: int) -> Floats:
    """Write whole vectors of x times the factors to y, and return y."""
    for at in range(0, count, LANES):
        store(y + at, load(x + at) * load(factors + at))
    return y


@kernel
def normalize(x: Floats, y: Floats, count: int, norm: NormVectors, start: int) -> Floats:
    """Write whole vectors of x, normed, to y, and return y. With no norm, return x.

    The norm's vectors are read from `start` on.
    """
    if not norm.scale:
        return x
    scale = norm.scale + start
    shift = norm.shift + start
    is_centered = bool(norm.shift)

    mean = np.float32(0)
    if is_centered:
        sums = splat(0.0)
        for at in range(0, count, LANES):
            sums += first_lanes(load(x + at), count - at)
        mean = total(sums) / np.float32(count)
    squares = splat(0.0)
    for at in range(0, count, LANES):
        deviation = first_lanes(load(x + at) - mean, count - at)
        squares = fma(deviation, deviation, squares)
    factor = 1 / math.sqrt(total(squares) / count + norm.epsilon)

    for at in range(0, count, LANES):
        standardized = (load(x + at) - mean) * factor
        store(y + at, fma(standardized, load(scale + at), load(shift + at) if is_centered else splat(0)))
    return y
