"""The sampler: one program a sample, with no sort and no wait for the host. backends/reference.py defines it."""

import types

import triton
import triton.language as tl

from ..noise import NOISE_RANGE, noise_bits
from .attention import BLOCK_SIZE, block_of
from .launch import Tensor
from .staging import RESULT, SAMPLE

# Triton's interpreter wants `tl` among a function's globals.
Any = Tensor
noise = triton.jit(types.FunctionType(noise_bits.__code__, globals()))

SAMPLE_WORDS, RESULT_WORDS = tl.constexpr(SAMPLE.itemsize // 4), tl.constexpr(RESULT.itemsize // 4)
ROW, TARGET, NUM_BIASES, BIASES, MASK = (tl.constexpr(word) for word in range(5))
SEED_LOW, SEED_HIGH, TOP_K, NUM_PROMPT, NUM_TOP = (tl.constexpr(word) for word in range(5, 10))
TEMPERATURE, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE = (tl.constexpr(word) for word in range(10, 16))
TOKEN, LOGPROB, TOP_TOKENS, TOP_LOGPROBS = (tl.constexpr(RESULT.fields[name][1] // 4) for name in RESULT.names)  # type: ignore[index, union-attr]
INFINITY, UNIT = tl.constexpr(float("inf")), tl.constexpr(1 / NOISE_RANGE)


@triton.jit
def as_floats(words: Tensor) -> Tensor:
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def in_order(bits: Tensor) -> Tensor:
    """Turn a float's bits into an int that sorts as the float does, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def rank_of(x: Tensor) -> Tensor:
    return in_order(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def float_at(rank: Tensor) -> Tensor:
    return in_order(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def sample(
    results: Tensor,
    logits: Tensor,
    scratch: Tensor,  # int32, as large as the logits
    history: Tensor,
    samples: Tensor,
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,  # the biases and masks follow the blocks
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    settings, results = samples + index * SAMPLE_WORDS, results + index * RESULT_WORDS
    logits, scratch = logits + index * STRIDE, scratch + index * STRIDE
    row, token, num_top = tl.load(settings + ROW), tl.load(settings + TARGET), tl.load(settings + NUM_TOP)
    if row < 0:
        return
    peak, likeliest, peaks, broken = survey(logits, INFINITY, 0, VOCAB, CHUNK)
    if broken:
        tl.store(results + TOKEN, 0)
        tl.store(as_floats(results) + LOGPROB, float("nan"))
        return
    if token < 0:
        position = tl.load(positions + row)
        source, top, token = logits, peak, likeliest
        if adjust(logits, scratch, settings, history, blocks, tl.load(tables + row), position, VOCAB, CHUNK):
            source = as_floats(scratch)
            top, token, peaks, broken = survey(source, INFINITY, 0, VOCAB, CHUNK)
        if tl.load(as_floats(settings) + TEMPERATURE) > 0:
            token = draw(source, top, token, peaks, settings, position, VOCAB, CHUNK)
    logprob = 0.0
    if num_top >= 0:
        log_total = tl.log(mass_from(logits, -INFINITY, peak, 1.0, VOCAB, CHUNK))
        logprob, value = tl.load(logits + token) - peak - log_total, peak
        for rank in range(num_top):
            if rank > 0:
                value, likeliest, peaks, broken = survey(logits, value, likeliest, VOCAB, CHUNK)
            tl.store(results + TOP_TOKENS + rank, likeliest)
            tl.store(as_floats(results) + TOP_LOGPROBS + rank, value - peak - log_total)
    tl.store(results + TOKEN, token)
    tl.store(as_floats(results) + LOGPROB, logprob)


@triton.jit
def survey(logits: Tensor, ceiling: Tensor, after: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> Tensor:
    """The best logit that ranks below token `after`, whose logit is `ceiling`, and its token.

    Also each lane's best, and whether any logit is not finite.
    """
    peaks, tokens = tl.full((CHUNK,), -INFINITY, tl.float32), tl.zeros((CHUNK,), tl.int32)
    broken = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCAB, CHUNK):
        at = start + tl.arange(0, CHUNK)
        x = tl.load(logits + at, at < VOCAB, -INFINITY)
        better = (x > peaks) & ((x < ceiling) | ((x == ceiling) & (at > after)))
        peaks, tokens = tl.where(better, x, peaks), tl.where(better, at, tokens)
        broken |= ((at < VOCAB) & ~(tl.abs(x) < INFINITY)).to(tl.int32)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, tokens, VOCAB)), peaks, tl.max(broken) > 0


@triton.jit
def adjust(
    logits: Tensor,
    scratch: Tensor,
    settings: Tensor,
    history: Tensor,
    blocks: Tensor,
    table: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    """Write the logits with their penalties, bias and mask to the scratch row, if there are any."""
    floats, lanes = as_floats(settings), tl.arange(0, CHUNK)
    repetition, frequency, presence = (
        tl.load(floats + REPETITION),
        tl.load(floats + FREQUENCY),
        tl.load(floats + PRESENCE),
    )
    penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    num_biases, mask = tl.load(settings + NUM_BIASES), tl.load(settings + MASK)
    if penalized:  # count first: the lowest bit says that a token was seen, the rest how often it was generated
        for start in range(0, VOCAB, CHUNK):
            tl.store(scratch + start + lanes, 0, start + lanes < VOCAB)
        tl.debug_barrier()
        for start in range(0, position + 1, CHUNK):
            seen = start + lanes <= position
            slots = block_of(blocks, table, start + lanes, seen) * BLOCK_SIZE + lanes % BLOCK_SIZE
            marks = scratch + tl.load(history + slots, seen, 0)
            tl.atomic_or(marks, 1, seen, sem="relaxed")
            tl.atomic_add(marks, 2, seen & (start + lanes >= tl.load(settings + NUM_PROMPT)), sem="relaxed")
        tl.debug_barrier()
    edited = penalized | (num_biases > 0) | (mask > 0)
    if edited:
        for start in range(0, VOCAB, CHUNK):
            at = start + lanes
            x = tl.load(logits + at, at < VOCAB, 0.0)
            counts = tl.load(scratch + at, at < tl.where(penalized, VOCAB, 0), 0, cache_modifier=".cg")
            x = tl.where(counts > 0, tl.where(x > 0, x / repetition, x * repetition), x)
            x -= tl.where(counts > 1, (counts >> 1).to(tl.float32) * frequency + presence, 0.0)
            allowed = (tl.load(blocks + mask + at // 32, (at < VOCAB) & (mask > 0), -1) >> (at % 32)) & 1
            tl.store(as_floats(scratch) + at, tl.where(allowed != 0, x, -INFINITY), at < VOCAB)
        tl.debug_barrier()
        biases = blocks + tl.load(settings + BIASES)
        for start in range(0, num_biases, CHUNK):
            listed = start + lanes < num_biases
            biased = as_floats(scratch) + tl.load(biases + start + lanes, listed, 0)
            amounts = tl.load(as_floats(biases) + num_biases + start + lanes, listed, 0.0)
            tl.store(biased, tl.load(biased, listed, 0.0) + amounts, listed)
        tl.debug_barrier()
    return edited


@triton.jit
def draw(
    logits: Tensor,
    peak: Tensor,
    token: Tensor,
    peaks: Tensor,
    settings: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    temperature, top_k = tl.load(as_floats(settings) + TEMPERATURE), tl.load(settings + TOP_K)
    top_p, min_p = tl.load(as_floats(settings) + TOP_P), tl.load(as_floats(settings) + MIN_P)
    floor, nucleus = -INFINITY, INFINITY
    if top_k > 0:
        floor = kth_largest(logits, peak, peaks, top_k, VOCAB, CHUNK)
    if top_p < 1:
        nucleus = top_p * mass_from(logits, floor, peak, 1 / temperature, VOCAB, CHUNK)
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(peak + temperature * tl.log(min_p), peak))
    # A winner inside the nucleus would also have won among the nucleus alone. One outside it rules out all below it.
    while floor <= peak:
        token = race(logits, floor, peak, 1 / temperature, settings, position, VOCAB, CHUNK)
        floor = INFINITY
        if top_p < 1:
            above = float_at(rank_of(tl.load(logits + token) + 0.0) + 1)
            if mass_from(logits, above, peak, 1 / temperature, VOCAB, CHUNK) >= nucleus:
                floor = above
    return token


@triton.jit
def race(
    logits: Tensor,
    floor: Tensor,
    peak: Tensor,
    sharpness: Tensor,
    settings: Tensor,
    position: Tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Tensor:
    """Gumbel-max among the logits from `floor` up."""
    seed_low, seed_high = tl.load(settings + SEED_LOW).to(tl.int64), tl.load(settings + SEED_HIGH).to(tl.int64)
    best, tokens = tl.full((CHUNK,), -INFINITY, tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCAB, CHUNK):
        at = start + tl.arange(0, CHUNK)
        x = tl.load(logits + at, at < VOCAB, -INFINITY)
        bits = noise(seed_low, seed_high, position.to(tl.int64), at.to(tl.int64)).to(tl.int32)
        u, rest = (bits.to(tl.float32) + 0.5) * UNIT, ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) * UNIT
        wait = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(rest))  # -log(1 - u), exact at both ends
        score = (x - peak) * sharpness - tl.log(wait)
        better = (x >= floor) & (score > best)
        best, tokens = tl.where(better, score, best), tl.where(better, at, tokens)
    return tl.min(tl.where(best == tl.max(best), tokens, VOCAB))


@triton.jit
def mass_from(
    logits: Tensor, floor: Tensor, peak: Tensor, sharpness: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> Tensor:
    """The summed weight of the logits from `floor` up, where the peak weighs 1."""
    sums = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VOCAB, CHUNK):
        at = start + tl.arange(0, CHUNK)
        x = tl.load(logits + at, at < VOCAB, -INFINITY)
        sums += tl.where(x >= floor, tl.exp((x - peak) * sharpness), 0.0)
    return tl.sum(sums)


@triton.jit
def kth_largest(
    logits: Tensor, peak: Tensor, peaks: Tensor, k: Tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> Tensor:
    # The k-th of the lanes' peaks is a lower bound, and is the answer unless two of the top k share a lane.
    low, high = rank_of(tl.full((), -INFINITY, tl.float32)), rank_of(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = tl.sum((peaks >= float_at(middle)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    high, trial = rank_of(peak), low + 1
    while low < high:
        counts, least = tl.zeros((CHUNK,), tl.int32), tl.full((CHUNK,), INFINITY, tl.float32)
        for start in range(0, VOCAB, CHUNK):
            at = start + tl.arange(0, CHUNK)
            x = tl.load(logits + at, at < VOCAB, -INFINITY)
            kept = x >= float_at(trial)
            counts, least = counts + kept.to(tl.int32), tl.where(kept, tl.minimum(least, x), least)
        spare = tl.sum(counts) - k
        low = tl.where(spare >= 0, tl.maximum(rank_of(tl.min(least)), trial), low)
        high = tl.where(spare > 0, high, tl.where(spare == 0, low, trial - 1))
        trial = tl.where((spare > 0) & (spare < 4), low + 1, (low + high + 1) >> 1)
    return float_at(low)
