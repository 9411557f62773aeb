"""The sampler: one program a sample, with no sort and no wait for the host. reference/sampling.py defines it.

A program goes through the vocabulary CHUNK tokens at a time, and each of its CHUNK lanes keeps a result of its own.
"""

import types

import triton
import triton.language as tl

from ...noise import NOISE_RANGE, noise_bits
from ..staging import RESULT, SAMPLE, word_of, words_in
from .functions import BLOCK_SIZE, Tensor, block_of

# Triton wants `tl`, and the names in a function's annotations, among its globals.
Any = Tensor
noise = triton.jit(types.FunctionType(noise_bits.__code__, globals()))

SAMPLE_WORDS = tl.constexpr(words_in(SAMPLE))
ROW = tl.constexpr(word_of(SAMPLE, "row"))
TARGET = tl.constexpr(word_of(SAMPLE, "target"))
NUM_BIASES = tl.constexpr(word_of(SAMPLE, "num_biases"))
BIASES_AT = tl.constexpr(word_of(SAMPLE, "biases_at"))
MASK_AT = tl.constexpr(word_of(SAMPLE, "mask_at"))
SEED_LOW = tl.constexpr(word_of(SAMPLE, "settings", "seed_low"))
SEED_HIGH = tl.constexpr(word_of(SAMPLE, "settings", "seed_high"))
TOP_K = tl.constexpr(word_of(SAMPLE, "settings", "top_k"))
NUM_PROMPT = tl.constexpr(word_of(SAMPLE, "settings", "num_prompt"))
NUM_TOP = tl.constexpr(word_of(SAMPLE, "settings", "num_top"))
TEMPERATURE = tl.constexpr(word_of(SAMPLE, "settings", "temperature"))
TOP_P = tl.constexpr(word_of(SAMPLE, "settings", "top_p"))
MIN_P = tl.constexpr(word_of(SAMPLE, "settings", "min_p"))
REPETITION_PENALTY = tl.constexpr(word_of(SAMPLE, "settings", "repetition_penalty"))
FREQUENCY_PENALTY = tl.constexpr(word_of(SAMPLE, "settings", "frequency_penalty"))
PRESENCE_PENALTY = tl.constexpr(word_of(SAMPLE, "settings", "presence_penalty"))

RESULT_WORDS = tl.constexpr(words_in(RESULT))
TOKEN = tl.constexpr(word_of(RESULT, "token"))
LOGPROB = tl.constexpr(word_of(RESULT, "logprob"))
TOP_TOKENS = tl.constexpr(word_of(RESULT, "top_tokens"))
TOP_LOGPROBS = tl.constexpr(word_of(RESULT, "top_logprobs"))

INFINITY = tl.constexpr(float("inf"))
NOISE_UNIT = tl.constexpr(1 / NOISE_RANGE)


@triton.jit
def as_floats(words: Tensor) -> Tensor:
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def flip_if_negative(bits: Tensor) -> Tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def to_ordinal(x: Tensor) -> Tensor:
    """Number the floats in order, so that the next larger float has the next integer."""
    return flip_if_negative(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def from_ordinal(ordinal: Tensor) -> Tensor:
    return flip_if_negative(ordinal.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def sample(
    results: Tensor,
    logits: Tensor,
    scratch: Tensor,  # int32, as large as the logits
    history: Tensor,  # each cache slot's token
    samples: Tensor,
    positions: Tensor,
    table_starts: Tensor,
    block_tables: Tensor,  # the biases and masks follow them
    LOGITS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    settings = samples + index * SAMPLE_WORDS
    result = results + index * RESULT_WORDS
    logits += index * LOGITS_STRIDE
    scratch += index * LOGITS_STRIDE
    row = tl.load(settings + ROW)
    token = tl.load(settings + TARGET)
    num_top = tl.load(settings + NUM_TOP)
    if row < 0:
        return
    peak, likeliest, lane_peaks, is_broken = find_peak(logits, INFINITY, 0, VOCAB, CHUNK)
    if is_broken:
        tl.store(result + TOKEN, 0)
        tl.store(as_floats(result) + LOGPROB, float("nan"))
        return

    if token < 0:
        position = tl.load(positions + row)
        table_start = tl.load(table_starts + row)
        adjusted = logits
        adjusted_peak = peak
        token = likeliest
        if adjust(logits, scratch, settings, history, block_tables, table_start, position, VOCAB, CHUNK):
            adjusted = as_floats(scratch)
            adjusted_peak, token, lane_peaks, is_broken = find_peak(adjusted, INFINITY, 0, VOCAB, CHUNK)
        if tl.load(as_floats(settings) + TEMPERATURE) > 0:
            token = draw(adjusted, adjusted_peak, token, lane_peaks, settings, position, VOCAB, CHUNK)

    logprob = 0.0
    if num_top >= 0:
        log_total = tl.log(mass_from(logits, -INFINITY, peak, 1.0, VOCAB, CHUNK))
        logprob = tl.load(logits + token) - peak - log_total
        logit = peak
        for rank in range(num_top):
            if rank > 0:
                logit, likeliest, lane_peaks, is_broken = find_peak(logits, logit, likeliest, VOCAB, CHUNK)
            tl.store(result + TOP_TOKENS + rank, likeliest)
            tl.store(as_floats(result) + TOP_LOGPROBS + rank, logit - peak - log_total)
    tl.store(result + TOKEN, token)
    tl.store(as_floats(result) + LOGPROB, logprob)


@triton.jit
def find_peak(logits: Tensor, ceiling: Tensor, after: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> Tensor:
    """The best logit that ranks below token `after`, whose logit is `ceiling`, and its token.

    Also each lane's best, and whether any logit is not finite.
    """
    lane_peaks = tl.full((CHUNK,), -INFINITY, tl.float32)
    lane_tokens = tl.zeros((CHUNK,), tl.int32)
    broken_lanes = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCAB, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        x = tl.load(logits + tokens, tokens < VOCAB, -INFINITY)
        ranks_below = (x < ceiling) | ((x == ceiling) & (tokens > after))
        is_better = (x > lane_peaks) & ranks_below
        lane_peaks = tl.where(is_better, x, lane_peaks)
        lane_tokens = tl.where(is_better, tokens, lane_tokens)
        broken_lanes |= ((tokens < VOCAB) & ~(tl.abs(x) < INFINITY)).to(tl.int32)
    peak = tl.max(lane_peaks)
    token = tl.min(tl.where(lane_peaks == peak, lane_tokens, VOCAB))
    return peak, token, lane_peaks, tl.max(broken_lanes) > 0


@triton.jit
def count_tokens(
    counts: Tensor,
    history: Tensor,
    block_table: Tensor,
    length: Tensor,
    num_prompt: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For each token, the lowest bit says that the sequence has it, and the rest how often it was generated."""
    lanes = tl.arange(0, CHUNK)
    for start in range(0, VOCAB, CHUNK):
        tl.store(counts + start + lanes, 0, start + lanes < VOCAB)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        positions = start + lanes
        in_sequence = positions < length
        slots = block_of(block_table, positions, in_sequence) * BLOCK_SIZE + positions % BLOCK_SIZE
        own_counts = counts + tl.load(history + slots, in_sequence, 0)
        tl.atomic_or(own_counts, 1, in_sequence, sem="relaxed")
        tl.atomic_add(own_counts, 2, in_sequence & (positions >= num_prompt), sem="relaxed")
    tl.debug_barrier()


@triton.jit
def adjust(
    logits: Tensor,
    scratch: Tensor,
    settings: Tensor,
    history: Tensor,
    block_tables: Tensor,
    table_start: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    """Write the logits with their penalties, bias and mask to the scratch row. Return whether there are any."""
    lanes = tl.arange(0, CHUNK)
    repetition = tl.load(as_floats(settings) + REPETITION_PENALTY)
    frequency = tl.load(as_floats(settings) + FREQUENCY_PENALTY)
    presence = tl.load(as_floats(settings) + PRESENCE_PENALTY)
    num_biases = tl.load(settings + NUM_BIASES)
    mask_at = tl.load(settings + MASK_AT)
    is_penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    is_adjusted = is_penalized | (num_biases > 0) | (mask_at > 0)
    if is_penalized:
        num_prompt = tl.load(settings + NUM_PROMPT)
        count_tokens(scratch, history, block_tables + table_start, position + 1, num_prompt, VOCAB, CHUNK)
    if is_adjusted:
        for start in range(0, VOCAB, CHUNK):
            tokens = start + lanes
            x = tl.load(logits + tokens, tokens < VOCAB, 0.0)
            counts = tl.load(scratch + tokens, tokens < tl.where(is_penalized, VOCAB, 0), 0, cache_modifier=".cg")
            x = tl.where(counts > 0, tl.where(x > 0, x / repetition, x * repetition), x)
            times_generated = counts >> 1
            x -= tl.where(times_generated > 0, times_generated.to(tl.float32) * frequency + presence, 0.0)
            mask_words = tl.load(block_tables + mask_at + tokens // 32, (tokens < VOCAB) & (mask_at > 0), -1)
            is_allowed = ((mask_words >> (tokens % 32)) & 1) != 0
            tl.store(as_floats(scratch) + tokens, tl.where(is_allowed, x, -INFINITY), tokens < VOCAB)
        tl.debug_barrier()
        bias_tokens = block_tables + tl.load(settings + BIASES_AT)
        bias_values = as_floats(bias_tokens) + num_biases
        for start in range(0, num_biases, CHUNK):
            listed = start + lanes < num_biases
            biased = as_floats(scratch) + tl.load(bias_tokens + start + lanes, listed, 0)
            amounts = tl.load(bias_values + start + lanes, listed, 0.0)
            tl.store(biased, tl.load(biased, listed, 0.0) + amounts, listed)
        tl.debug_barrier()
    return is_adjusted


@triton.jit
def draw(
    logits: Tensor,
    peak: Tensor,
    token: Tensor,  # the peak's
    lane_peaks: Tensor,
    settings: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    temperature = tl.load(as_floats(settings) + TEMPERATURE)
    top_k = tl.load(settings + TOP_K)
    top_p = tl.load(as_floats(settings) + TOP_P)
    min_p = tl.load(as_floats(settings) + MIN_P)
    floor = -INFINITY  # the least logit that may be drawn
    nucleus_mass = INFINITY
    if top_k > 0:
        floor = kth_largest(logits, peak, lane_peaks, top_k, VOCAB, CHUNK)
    if top_p < 1:
        nucleus_mass = top_p * mass_from(logits, floor, peak, 1 / temperature, VOCAB, CHUNK)
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(peak + temperature * tl.log(min_p), peak))
    # A winner inside the nucleus would also have won among the nucleus alone. One outside it rules out all below it.
    while floor <= peak:
        token = gumbel_max(logits, floor, peak, 1 / temperature, settings, position, VOCAB, CHUNK)
        floor = INFINITY
        if top_p < 1:
            just_above = from_ordinal(to_ordinal(tl.load(logits + token) + 0.0) + 1)  # adding 0 turns -0 into 0
            if mass_from(logits, just_above, peak, 1 / temperature, VOCAB, CHUNK) >= nucleus_mass:
                floor = just_above
    return token


@triton.jit
def gumbel_max(
    logits: Tensor,
    floor: Tensor,
    peak: Tensor,
    inverse_temperature: Tensor,
    settings: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    """Draw among the logits from `floor` up."""
    seed_low = tl.load(settings + SEED_LOW).to(tl.int64)
    seed_high = tl.load(settings + SEED_HIGH).to(tl.int64)
    lane_scores = tl.full((CHUNK,), -INFINITY, tl.float32)
    lane_tokens = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCAB, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        x = tl.load(logits + tokens, tokens < VOCAB, -INFINITY)
        bits = noise(seed_low, seed_high, position.to(tl.int64), tokens.to(tl.int64)).to(tl.int32)
        u = (bits.to(tl.float32) + 0.5) * NOISE_UNIT
        one_less_u = ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) * NOISE_UNIT
        exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(one_less_u))  # exact at both ends
        scores = (x - peak) * inverse_temperature - tl.log(exponential)
        is_better = (x >= floor) & (scores > lane_scores)
        lane_scores = tl.where(is_better, scores, lane_scores)
        lane_tokens = tl.where(is_better, tokens, lane_tokens)
    return tl.min(tl.where(lane_scores == tl.max(lane_scores), lane_tokens, VOCAB))


@triton.jit
def mass_from(
    logits: Tensor, floor: Tensor, peak: Tensor, inverse_temperature: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> Tensor:
    """The summed weight of the logits from `floor` up, where the peak weighs 1."""
    sums = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VOCAB, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        x = tl.load(logits + tokens, tokens < VOCAB, -INFINITY)
        sums += tl.where(x >= floor, tl.exp((x - peak) * inverse_temperature), 0.0)
    return tl.sum(sums)


@triton.jit
def kth_largest(
    logits: Tensor, peak: Tensor, lane_peaks: Tensor, k: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> Tensor:
    """By bisection over the floats' ordinals."""
    # The k-th of the lanes' peaks is a lower bound, and is the answer unless two of the top k share a lane.
    low = to_ordinal(tl.full((), -INFINITY, tl.float32))
    high = to_ordinal(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        is_enough = tl.sum((lane_peaks >= from_ordinal(middle)).to(tl.int32)) >= k
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)

    high = to_ordinal(peak)
    trial = low + 1
    while low < high:
        counts = tl.zeros((CHUNK,), tl.int32)
        least_kept = tl.full((CHUNK,), INFINITY, tl.float32)
        for start in range(0, VOCAB, CHUNK):
            tokens = start + tl.arange(0, CHUNK)
            x = tl.load(logits + tokens, tokens < VOCAB, -INFINITY)
            is_kept = x >= from_ordinal(trial)
            counts += is_kept.to(tl.int32)
            least_kept = tl.where(is_kept, tl.minimum(least_kept, x), least_kept)
        surplus = tl.sum(counts) - k
        low = tl.where(surplus >= 0, tl.maximum(to_ordinal(tl.min(least_kept)), trial), low)
        high = tl.where(surplus > 0, high, tl.where(surplus == 0, low, trial - 1))
        # A small surplus is quicker to drop one logit at a time.
        trial = tl.where((surplus > 0) & (surplus < 4), low + 1, (low + high + 1) >> 1)
    return from_ordinal(low)
