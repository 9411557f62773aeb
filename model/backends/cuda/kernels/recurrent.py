"""Layers that carry a state along a sequence. A program has one sequence, whose rows it takes in order.

`states` is the op's own part of slot 0. A sequence that only pads the bucket has no rows.
"""

import triton
import triton.language as tl

from ....program import ops
from .functions import Tensor, activate

UNIT_EPSILON = tl.constexpr(ops.UNIT_EPSILON)
SMALL_EXPONENTIAL = tl.constexpr(0.01)  # below this, 1 + x has lost too many of its bits


@triton.jit
def convolve(
    out: Tensor,
    x: Tensor,
    taps: Tensor,  # [tap, WIDTH]
    bias: Tensor,
    states: Tensor,  # [NUM_TAPS - 1, WIDTH]: the last inputs, oldest first
    positions: Tensor,
    sequence_starts: Tensor,
    state_sources: Tensor,
    state_targets: Tensor,
    ACTIVATION: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    first_row = tl.load(sequence_starts + sequence)
    end_row = tl.load(sequence_starts + sequence + 1)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    in_width = columns < WIDTH
    NUM_KEPT: tl.constexpr = NUM_TAPS - 1
    for start in tl.range(first_row, end_row, ROWS, num_stages=1):
        source = states + tl.load(state_sources + sequence).to(tl.int64) * SLOT_STRIDE
        has_past = tl.load(positions + first_row) > 0
        rows = start + tl.arange(0, ROWS)[:, None]
        inside = (rows < end_row) & in_width
        targets = tl.load(state_targets + rows, rows < end_row, -1)
        sums = tl.zeros((ROWS, CHUNK), tl.float32) + tl.load(bias + columns, in_width, 0.0)
        for tap in tl.static_range(NUM_TAPS):
            own_rows = rows - NUM_KEPT + tap
            is_earlier = own_rows < first_row
            places = (own_rows - first_row + NUM_KEPT) * WIDTH + columns
            earlier = tl.load(source + places, inside & is_earlier & has_past, 0.0)
            inputs = tl.where(
                is_earlier, earlier, tl.load(x + own_rows * X_STRIDE + columns, inside & ~is_earlier, 0.0)
            )
            sums = tl.fma(inputs, tl.load(taps + tap * WIDTH + columns, in_width, 0.0), sums)
            if tap > 0:
                # A target may be the source. Only the taps before this one read what it overwrites there.
                tl.debug_barrier()
                target = states + targets.to(tl.int64) * SLOT_STRIDE
                tl.store(target + (tap - 1) * WIDTH + columns, inputs, inside & (targets >= 0))
        tl.store(out + rows * OUT_STRIDE + columns, activate(sums, ACTIVATION), inside)


@triton.jit
def softplus(x: Tensor) -> Tensor:
    small = tl.exp(-tl.abs(x))
    by_series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < SMALL_EXPONENTIAL, by_series, tl.log(1 + small))


@triton.jit
def inverse_length(x: Tensor) -> Tensor:
    return tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + UNIT_EPSILON)


@triton.jit
def delta_rule(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: Tensor,
    strengths: Tensor,
    intervals: Tensor,
    states: Tensor,  # [head, KEY_SIZE, VALUE_SIZE]
    key_heads: Tensor,  # [head]
    decay_rates: Tensor,
    interval_biases: Tensor,
    norm_scale: Tensor,
    positions: Tensor,
    sequence_starts: Tensor,
    state_sources: Tensor,
    state_targets: Tensor,
    norm_epsilon: float,
    OUT_STRIDE: tl.constexpr,
    QUERIES_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    STRENGTHS_STRIDE: tl.constexpr,
    INTERVALS_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
) -> None:
    """The second axis is the value head, whose state stays in registers."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    first_row = tl.load(sequence_starts + sequence)
    end_row = tl.load(sequence_starts + sequence + 1)
    if first_row == end_row:
        return
    key_channels = tl.arange(0, PADDED_KEYS)[:, None]
    value_channels = tl.arange(0, PADDED_VALUES)[None, :]
    in_key = key_channels < KEY_SIZE
    in_value = value_channels < VALUE_SIZE
    key_columns = tl.load(key_heads + head) * KEY_SIZE + key_channels
    value_columns = head * VALUE_SIZE + value_channels
    decay_rate = tl.load(decay_rates + head)
    interval_bias = tl.load(interval_biases + head)
    scale = tl.load(norm_scale + value_channels, in_value, 0.0)

    places = (head * KEY_SIZE + key_channels) * VALUE_SIZE + value_channels
    source = states + tl.load(state_sources + sequence).to(tl.int64) * SLOT_STRIDE
    state = tl.load(source + places, in_key & in_value & (tl.load(positions + first_row) > 0), 0.0)
    for row in range(first_row, end_row):
        key = tl.load(keys + row * KEYS_STRIDE + key_columns, in_key, 0.0)
        query = tl.load(queries + row * QUERIES_STRIDE + key_columns, in_key, 0.0)
        value = tl.load(values + row * VALUES_STRIDE + value_columns, in_value, 0.0)
        gate = tl.load(gates + row * GATES_STRIDE + value_columns, in_value, 0.0)
        strength = tl.sigmoid(tl.load(strengths + row * STRENGTHS_STRIDE + head))
        interval = softplus(tl.load(intervals + row * INTERVALS_STRIDE + head) + interval_bias)
        target = tl.load(state_targets + row)

        key *= inverse_length(key)
        query *= inverse_length(query) * KEY_SIZE**-0.5
        state *= tl.exp(-decay_rate * interval)
        state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * strength)
        recalled = tl.sum(query * state, 0, keep_dims=True)
        normed = recalled * tl.rsqrt(tl.sum(recalled * recalled, 1, keep_dims=True) / VALUE_SIZE + norm_epsilon)
        tl.store(out + row * OUT_STRIDE + value_columns, normed * scale * (gate * tl.sigmoid(gate)), in_value)
        if target >= 0:
            tl.store(states + target.to(tl.int64) * SLOT_STRIDE + places, state, in_key & in_value)
