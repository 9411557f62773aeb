"""The launches of Convolve and DeltaRule. Their programs are the same in every bucket, and only their number grows."""

from triton import cdiv, next_power_of_2

from ....program.ops import Convolve, DeltaRule, Recurrent, inputs
from ..kernels import recurrent
from ..launch import Launch
from ..memory import Memory
from .arguments import Arguments, matrices, step_inputs

CONVOLVED_ROWS = 16  # in a trip
CONVOLVED_CHANNELS = 128  # by one program
LARGE_STATE = 128 * 64  # numbers, for which four warps have too few registers


def convolve(memory: Memory, op: Convolve, num_rows: int) -> Launch:
    return Launch(
        recurrent.convolve,
        (most_sequences(memory, num_rows), cdiv(op.out.width, CONVOLVED_CHANNELS)),
        **matrices(memory, out=op.out, x=op.x),
        **state_arguments(memory, op),
        taps=memory.on_card(op.taps),
        bias=memory.on_card(op.bias),
        ACTIVATION=op.activation.value,
        NUM_TAPS=len(op.taps),
        WIDTH=op.out.width,
        ROWS=max(CONVOLVED_ROWS, next_power_of_2(len(op.taps))),
        CHUNK=CONVOLVED_CHANNELS,
    )


def delta_rule(memory: Memory, op: DeltaRule, num_rows: int) -> Launch:
    spec = op.spec
    padded_keys = next_power_of_2(spec.key_size)
    padded_values = next_power_of_2(spec.value_size)
    return Launch(
        recurrent.delta_rule,
        (most_sequences(memory, num_rows), spec.num_value_heads),
        **matrices(memory, out=op.out, **inputs(op)),
        **state_arguments(memory, op),
        key_heads=memory.key_heads(spec),
        decay_rates=memory.on_card(spec.decay_rates),
        interval_biases=memory.on_card(spec.interval_biases),
        norm_scale=memory.on_card(spec.norm.scale),
        norm_epsilon=float(spec.norm.epsilon),
        KEY_SIZE=spec.key_size,
        VALUE_SIZE=spec.value_size,
        PADDED_KEYS=padded_keys,
        PADDED_VALUES=padded_values,
        num_warps=8 if padded_keys * padded_values > LARGE_STATE else 4,
    )


def most_sequences(memory: Memory, num_rows: int) -> int:
    return min(num_rows, memory.capacity.max_samples)


def state_arguments(memory: Memory, op: Recurrent) -> Arguments:
    return step_inputs(memory, "positions", "sequence_starts", "state_sources", "state_targets") | {
        "states": memory.cache.states[0, memory.cache_layout.states[op].start :],
        "SLOT_STRIDE": memory.cache_layout.state_stride,
    }
