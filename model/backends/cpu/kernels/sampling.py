"""The sampler. It never sorts the vocabulary; reference/sampling.py says plainly what it computes."""

import math

import numpy as np

from ....batch import MAX_TOP_LOGPROBS, SAMPLING
from ...noise import NOISE_RANGE, noise_bits
from ..jit import inlined, kernel
from ..simd.pointers import NULL, Floats, Ints, as_ints
from ..simd.records import Record, reader_of
from ..simd.target import LANES
from ..simd.vectors import (
    bits_of_lanes,
    lanes_of_bits,
    largest,
    load,
    lowest_bit,
    maximum,
    splat,
    store,
    total,
    where,
)
from .functions import copy, exp, pad_to_vector
from .records import Matrix, Step, block_table_of, row_of, slot_of

SCRATCH_ROWS = 3  # each as wide as the logits
Settings = np.recarray  # one element of an array of SAMPLING


class SampleOp(Record):
    logits: Matrix
    vocab_size: int
    history: Ints  # each cache slot's token
    # The arrays of the Result.
    tokens: Ints
    logprobs: Floats
    top_tokens: Ints
    top_logprobs: Floats


class Edit(Record):
    """One sample's bias and mask."""

    num_biases: int = 0
    bias_tokens: Ints = NULL
    bias_values: Floats = NULL
    mask: Ints = NULL


noise = inlined(noise_bits)
read_settings = reader_of(SAMPLING)
read_edit = reader_of(Edit)


@kernel
def sample(op: SampleOp, step: Step, index: int, scratch: Floats) -> None:
    """Fill in sample `index` of the result."""
    settings = read_settings(step.sampling, index)
    logits = row_of(op.logits, index)
    size = op.vocab_size
    adjusted = scratch
    spare = scratch + op.logits.stride

    pad_to_vector(logits, size, -np.finfo(np.float32).max)
    if not is_finite(logits, size):
        op.tokens[index] = 0
        op.logprobs[index] = np.nan
        return
    peak = find_peak(logits, size)
    token = step.targets[index]
    if token < 0:
        position = step.positions[step.sample_rows[index]]
        if adjust(op, step, settings, index, adjusted, as_ints(spare)):
            token = draw(adjusted, size, find_peak(adjusted, size), settings, position, spare)
        else:
            token = draw(logits, size, peak, settings, position, spare)
    op.tokens[index] = token
    op.logprobs[index] = 0

    if settings.num_top >= 0:
        log_total = np.float32(math.log(mass_from(logits, size, -np.inf, peak, 1.0)))
        op.logprobs[index] = logits[token] - peak - log_total
        top_tokens = op.top_tokens + index * MAX_TOP_LOGPROBS
        top_logprobs = op.top_logprobs + index * MAX_TOP_LOGPROBS
        rank_top(logits, size, settings.num_top, top_tokens, spare)
        for rank in range(settings.num_top):
            top_logprobs[rank] = logits[top_tokens[rank]] - peak - log_total


@kernel
def find_peak(logits: Floats, size: int) -> float:
    peaks = splat(-np.inf)
    for at in range(0, size, LANES):
        peaks = maximum(load(logits + at), peaks)
    return largest(peaks)


@inlined
def is_finite(logits: Floats, size: int) -> bool:
    zeros = splat(0.0)
    for at in range(0, size, LANES):
        zeros += load(logits + at) * 0.0
    return total(zeros) == 0


@kernel
def adjust(op: SampleOp, step: Step, settings: Settings, index: int, y: Floats, counts: Ints) -> bool:
    """Write the logits with their penalties, bias and mask to y. Return False, and write nothing, if there are none."""
    edit = read_edit(step.edits, index)
    is_penalized = settings.repetition_penalty != 1 or settings.frequency_penalty != 0 or settings.presence_penalty != 0
    if not is_penalized and edit.num_biases == 0 and not edit.mask:
        return False
    copy(row_of(op.logits, index), y, op.vocab_size)
    if is_penalized:
        penalize(op, step, settings, index, y, counts)
    for entry in range(edit.num_biases):
        y[edit.bias_tokens[entry]] += edit.bias_values[entry]
    if edit.mask:
        for at in range(0, op.vocab_size, LANES):
            is_allowed = lanes_of_bits(edit.mask[at // 32] >> at % 32)
            store(y + at, where(is_allowed, load(y + at), -np.inf))
    return True


@inlined
def penalize(op: SampleOp, step: Step, settings: Settings, index: int, y: Floats, counts: Ints) -> None:
    """It touches only the tokens of the sequence, so `counts` need not be clear."""
    logits = row_of(op.logits, index)
    row = step.sample_rows[index]
    block_table = block_table_of(step, row)
    length = step.positions[row] + 1
    for position in range(length):
        counts[op.history[slot_of(block_table, position)]] = 0
    for position in range(settings.num_prompt, length):
        counts[op.history[slot_of(block_table, position)]] += 1
    for position in range(length):
        token = op.history[slot_of(block_table, position)]
        x = logits[token]
        x = x / settings.repetition_penalty if x > 0 else x * settings.repetition_penalty
        if counts[token]:
            x -= np.float32(counts[token]) * settings.frequency_penalty + settings.presence_penalty
        y[token] = x


@kernel
def draw(logits: Floats, size: int, peak: float, settings: Settings, position: int, spare: Floats) -> int:
    if settings.temperature == 0:
        for at in range(0, size, LANES):
            hits = bits_of_lanes(load(logits + at) >= peak)
            if hits:
                return at + lowest_bit(hits)
    inverse_temperature = np.float32(1) / settings.temperature

    floor = np.float32(-np.inf)  # the least logit that may be drawn
    if settings.top_k:
        floor = kth_largest(logits, size, settings.top_k, spare)
    nucleus_mass = np.float32(np.inf)
    if settings.top_p < 1:
        nucleus_mass = settings.top_p * mass_from(logits, size, floor, peak, inverse_temperature)
    if settings.min_p > 0:
        floor = max(floor, peak + settings.temperature * np.log(settings.min_p))

    # A winner inside the nucleus would also have won among the nucleus alone. One outside it rules out all below it.
    while True:
        token = gumbel_max(logits, size, floor, peak, settings, position, as_ints(spare))
        floor = np.nextafter(logits[token], np.float32(np.inf))
        if settings.top_p >= 1 or floor > peak:
            return token
        if mass_from(logits, size, floor, peak, inverse_temperature) < nucleus_mass:
            return token


@kernel
def gumbel_max(
    logits: Floats, size: int, floor: float, peak: float, settings: Settings, position: int, bits: Ints
) -> int:
    """Draw among the logits from `floor` up: the token whose weight is largest over its exponential noise."""
    inverse_temperature = np.float32(1) / settings.temperature
    seed_low = settings.seed_low
    seed_high = settings.seed_high
    best_score = 0.0
    best_token = 0
    for at in range(0, size, LANES):
        x = load(logits + at)
        hits = bits_of_lanes(x >= floor)
        if not hits:
            continue
        for lane in range(LANES):
            bits[lane] = noise(seed_low, seed_high, position, at + lane)
        # The noise is larger than the uniform number that it comes from, so few tokens need the logarithm.
        weights = exp((x - peak) * inverse_temperature)
        hits &= bits_of_lanes(weights > load(bits) * (0.999 * best_score / NOISE_RANGE))
        while hits:
            lane = lowest_bit(hits)
            hits &= hits - 1
            exponential = -math.log1p(-(bits[lane] + 0.5) / NOISE_RANGE)
            score = math.exp(np.float64(logits[at + lane] - peak) * inverse_temperature) / exponential
            if score > best_score:
                best_score = score
                best_token = at + lane
    return best_token


@kernel
def mass_from(logits: Floats, size: int, floor: float, peak: float, inverse_temperature: float) -> float:
    """The summed weight of the logits from `floor` up, where the peak weighs 1."""
    sums = splat(0.0)
    for at in range(0, size, LANES):
        x = load(logits + at)
        if bits_of_lanes(x >= floor):
            sums += where(x >= floor, exp((x - peak) * inverse_temperature), 0.0)
    return total(sums)


@kernel
def kth_largest(logits: Floats, size: int, k: int, heap: Floats) -> float:
    """The k largest so far are kept in a min-heap."""
    for slot in range(k):
        heap[slot] = -np.inf
    heap[k] = np.inf  # so that every node has both children or none
    for at in range(0, size, LANES):
        hits = bits_of_lanes(load(logits + at) > heap[0])
        while hits:
            x = logits[at + lowest_bit(hits)]
            hits &= hits - 1
            if x > heap[0]:
                replace_smallest(heap, k, x)
    return heap[0]


@inlined
def replace_smallest(heap: Floats, size: int, x: float) -> None:
    slot = 0
    while 2 * slot + 1 < size:
        left = 2 * slot + 1
        smaller_child = left + int(heap[left + 1] < heap[left])  # with no branch to mispredict
        if heap[smaller_child] >= x:
            break
        heap[slot] = heap[smaller_child]
        slot = smaller_child
    heap[slot] = x


@kernel
def rank_top(logits: Floats, size: int, count: int, tokens: Ints, values: Floats) -> None:
    """Find the `count` likeliest tokens, in order, by insertion. A tie goes to the lower id."""
    if count == 0:
        return
    for rank in range(count):
        values[rank] = -np.inf
    for at in range(0, size, LANES):
        hits = bits_of_lanes(load(logits + at) > values[count - 1])
        while hits:
            token = at + lowest_bit(hits)
            hits &= hits - 1
            rank = count - 1
            if logits[token] <= values[rank]:
                continue
            while rank and logits[token] > values[rank - 1]:
                tokens[rank] = tokens[rank - 1]
                values[rank] = values[rank - 1]
                rank -= 1
            tokens[rank] = token
            values[rank] = logits[token]
