"""The sampler. It never sorts the vocabulary; backends/reference.py says plainly what it computes."""

import math

import numpy as np

from ...batch import MAX_TOP_LOGPROBS, SAMPLING
from ..noise import NOISE_RANGE, noise_bits
from .functions import copy, exp
from .jit import inlined, kernel
from .simd import (
    LANES,
    Pointer,
    bits_of_lanes,
    floats,
    ints,
    lanes_of_bits,
    largest,
    load,
    lowest_bit,
    maximum,
    record_reader,
    splat,
    store,
    total,
    where,
)
from .tables import EDIT, Record

noise = inlined(noise_bits)
settings_at, edit_at = record_reader(SAMPLING), record_reader(EDIT)


@kernel
def sample(op: Record, step: Record, index: int, scratch: int) -> None:
    """Fill in row `index` of the result. `scratch` is the address of three rows as wide as the logits."""
    settings = settings_at(step.sampling, index)
    logits, size = floats(op.x) + index * op.x_stride, op.width
    adjusted, spare = floats(scratch), scratch + 4 * op.x_stride
    token, row = ints(step.targets)[index], ints(step.sample_rows)[index]
    for padding in range(size, -(-size // LANES) * LANES):
        logits[padding] = -np.finfo(np.float32).max
    peak, logprob = find_peak(logits, size), np.float32(0)
    if not is_finite(logits, size):
        token, logprob = 0, np.float32(np.nan)
    elif token < 0 and adjust(step, settings, index, logits, adjusted, size, ints(spare)):
        token = draw(adjusted, size, find_peak(adjusted, size), settings, ints(step.positions)[row], spare)
    elif token < 0:
        token = draw(logits, size, peak, settings, ints(step.positions)[row], spare)
    if settings.num_top >= 0 and logprob == 0:
        log_total = np.float32(math.log(mass_from(logits, size, -np.inf, peak, 1.0)))
        logprob = logits[token] - peak - log_total
        top_tokens = ints(step.top_tokens) + index * MAX_TOP_LOGPROBS
        top_logprobs = floats(step.top_logprobs) + index * MAX_TOP_LOGPROBS
        rank_top(logits, size, settings.num_top, top_tokens, floats(spare))
        for rank in range(settings.num_top):
            top_logprobs[rank] = logits[top_tokens[rank]] - peak - log_total
    ints(step.sampled)[index] = token
    floats(step.logprobs)[index] = logprob


@kernel
def find_peak(logits: Pointer, size: int) -> float:
    peaks = splat(-np.inf)
    for at in range(0, size, LANES):
        peaks = maximum(load(logits + at), peaks)
    return largest(peaks)


@inlined
def is_finite(logits: Pointer, size: int) -> bool:
    zeros = splat(0.0)
    for at in range(0, size, LANES):
        zeros += load(logits + at) * 0.0
    return total(zeros) == 0


@kernel
def adjust(step: Record, settings: Record, index: int, logits: Pointer, y: Pointer, size: int, counts: Pointer) -> bool:
    """Write the logits with their penalties, bias and mask to y, if there are any."""
    edit = edit_at(step.edits, index)
    penalized = settings.repetition_penalty != 1 or settings.frequency_penalty != 0 or settings.presence_penalty != 0
    if not (penalized or edit.num_biases or edit.mask):
        return False
    copy(logits, y, size)
    if penalized:
        row = ints(step.sample_rows)[index]
        blocks, length = ints(step.block_tables) + ints(step.table_starts)[row], ints(step.positions)[row] + 1
        for position in range(length):
            counts[token_at(step, blocks, position)] = 0
        for position in range(settings.num_prompt, length):
            counts[token_at(step, blocks, position)] += 1
        for position in range(length):
            token = token_at(step, blocks, position)
            x, count = logits[token], np.float32(counts[token])
            x = x / settings.repetition_penalty if x > 0 else x * settings.repetition_penalty
            y[token] = x - (count * settings.frequency_penalty + settings.presence_penalty) if count else x
    for entry in range(edit.num_biases):
        y[ints(edit.bias_tokens)[entry]] += floats(edit.bias_values)[entry]
    if edit.mask:
        for at in range(0, size, LANES):
            store(y + at, where(lanes_of_bits(ints(edit.mask)[at // 32] >> at % 32), load(y + at), -np.inf))
    return True


@inlined
def token_at(step: Record, blocks: Pointer, position: int) -> int:
    return ints(step.history)[blocks[position // LANES] * LANES + position % LANES]


@kernel
def draw(logits: Pointer, size: int, peak: float, settings: Record, position: int, spare: int) -> int:
    if settings.temperature == 0:
        for at in range(0, size, LANES):
            hits = bits_of_lanes(load(logits + at) >= peak)
            if hits:
                return at + lowest_bit(hits)
    sharpness = np.float32(1) / settings.temperature
    floor = kth_largest(logits, size, settings.top_k, floats(spare)) if settings.top_k else np.float32(-np.inf)
    nucleus = settings.top_p * mass_from(logits, size, floor, peak, sharpness) if settings.top_p < 1 else np.inf
    if settings.min_p > 0:
        floor = max(floor, peak + settings.temperature * np.log(settings.min_p))
    # A winner inside the nucleus would also have won among the nucleus alone. One outside it rules out all below it.
    while True:
        token = race(logits, size, floor, peak, settings, position, ints(spare))
        floor = np.nextafter(logits[token], np.float32(np.inf))
        if settings.top_p >= 1 or floor > peak or mass_from(logits, size, floor, peak, sharpness) < nucleus:
            return token


@kernel
def race(logits: Pointer, size: int, floor: float, peak: float, settings: Record, position: int, bits: Pointer) -> int:
    """Gumbel-max among the logits from `floor` up: the token with the most weight over an exponential wait."""
    sharpness, best, winner = np.float32(1) / settings.temperature, 0.0, 0
    seed_low, seed_high = settings.seed_low, settings.seed_high
    for at in range(0, size, LANES):
        x = load(logits + at)
        hits = bits_of_lanes(x >= floor)
        if not hits:
            continue
        for lane in range(LANES):
            bits[lane] = noise(seed_low, seed_high, position, at + lane)
        # A wait is longer than its uniform number, so few tokens need the logarithm.
        hits &= bits_of_lanes(exp((x - peak) * sharpness) > load(bits) * (0.999 * best / NOISE_RANGE))
        while hits:
            lane, hits = lowest_bit(hits), hits & (hits - 1)
            wait = -math.log1p(-(bits[lane] + 0.5) / NOISE_RANGE)
            score = math.exp(np.float64(logits[at + lane] - peak) * sharpness) / wait
            if score > best:
                best, winner = score, at + lane
    return winner


@kernel
def mass_from(logits: Pointer, size: int, floor: float, peak: float, sharpness: float) -> float:
    """The summed weight of the logits from `floor` up, where the peak weighs 1."""
    sums = splat(0.0)
    for at in range(0, size, LANES):
        x = load(logits + at)
        if bits_of_lanes(x >= floor):
            sums += where(x >= floor, exp((x - peak) * sharpness), 0.0)
    return total(sums)


@kernel
def kth_largest(logits: Pointer, size: int, k: int, heap: Pointer) -> float:
    for slot in range(k + 1):
        heap[slot] = -np.inf if slot < k else np.inf
    for at in range(0, size, LANES):
        hits = bits_of_lanes(load(logits + at) > heap[0])
        while hits:
            x, hits = logits[at + lowest_bit(hits)], hits & (hits - 1)
            if x > heap[0]:
                replace_smallest(heap, k, x)
    return heap[0]


@inlined
def replace_smallest(heap: Pointer, size: int, x: float) -> None:
    slot = 0
    while 2 * slot + 1 < size:
        child = 2 * slot + 1 + (heap[2 * slot + 2] < heap[2 * slot + 1])
        if heap[child] >= x:
            break
        heap[slot], slot = heap[child], child
    heap[slot] = x


@kernel
def rank_top(logits: Pointer, size: int, count: int, tokens: Pointer, values: Pointer) -> None:
    """Find the `count` likeliest tokens, in order; a tie goes to the lower id."""
    for rank in range(count):
        values[rank] = -np.inf
    for at in range(0, size if count else 0, LANES):
        hits = bits_of_lanes(load(logits + at) > values[count - 1])
        while hits:
            token, hits, rank = at + lowest_bit(hits), hits & (hits - 1), count - 1
            if logits[token] <= values[rank]:
                continue
            while rank and logits[token] > values[rank - 1]:
                tokens[rank], values[rank] = tokens[rank - 1], values[rank - 1]
                rank -= 1
            tokens[rank], values[rank] = token, logits[token]
