"""Read a tile of weights: plain, as [column, depth], or quantized, as ../coding.py describes."""

import triton
import triton.language as tl

from ..coding import Coding
from .functions import Tensor, below

# A level put in the low bits of one of these floats adds its own value. That is faster than a conversion.
FLOAT16_OF_1024 = tl.constexpr(0x6400)
BFLOAT16_OF_128 = tl.constexpr(0x4300)
BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def load_weights(
    rows: Tensor,  # [column]: where each one's weights start
    in_width: Tensor,
    start: Tensor,  # along the depth, a multiple of STEP
    STEP: tl.constexpr,  # of whole units, if it is quantized
    DEPTH: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Tensor:
    """[column, STEP]. Past the depth they are finite, so zeros in the other operand cancel them."""
    if CODING is None:
        k = start + tl.arange(0, STEP)[None, :]
        values = tl.load(rows[:, None] + k, in_width[:, None] & below(k, DEPTH, STEP), 0.0).to(DTYPE)
    else:
        pairs = load_plane(rows + low_start(CODING, DEPTH), in_width, start, STEP, DEPTH, CODING.low_bits)
        if CODING.high_bits:
            high = load_plane(rows + high_start(CODING, DEPTH), in_width, start, STEP, DEPTH, CODING.high_bits)
            pairs |= high << CODING.low_bits
        if CODING.table is not None:
            pairs = look_up(pairs, table_word(CODING, 0), table_word(CODING, 1))
        values = dequantize(pairs, load_scales(rows, in_width, start, STEP, DEPTH, CODING), CODING, DTYPE)
    return values


@triton.jit
def load_scales(
    rows: Tensor, in_width: Tensor, start: Tensor, STEP: tl.constexpr, DEPTH: tl.constexpr, CODING: tl.constexpr
) -> Tensor:
    """[column, slice, group in the slice, 1]: words with a scale in the low half, and any offset in the high one.

    Triton shares the tile out among threads as it does the last load, which is this one. So each slice loads a word,
    even if its neighbour has the same. With fewer words than threads, several would unpack the same weights.
    """
    SLICE: tl.constexpr = CODING.slice_size
    GROUP: tl.constexpr = CODING.group if CODING.group < SLICE else SLICE
    slices = start + SLICE * tl.arange(0, STEP // SLICE)[None, :, None, None]
    inside = in_width[:, None, None, None] & below(slices, DEPTH, STEP)
    words = tl.load(rows[:, None, None, None] + slices // CODING.span, inside, 0)
    groups = slices + GROUP * tl.arange(0, SLICE // GROUP)[:, None]
    return words >> 16 * (groups % CODING.span // CODING.group)


@triton.jit
def load_plane(
    rows: Tensor, in_width: Tensor, start: Tensor, STEP: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> Tensor:
    """[column, STEP / 2]: two neighbours' bits, in the halves of a word."""
    PLACES: tl.constexpr = 16 // BITS
    UNIT: tl.constexpr = 8 * PLACES
    # The axes are column, unit, place in a half, and word.
    units = start // UNIT + tl.arange(0, STEP // UNIT)[None, :, None, None]
    inside = in_width[:, None, None, None] & below(units, (DEPTH - 1) // UNIT + 1, STEP // UNIT)
    words = tl.load(rows[:, None, None, None] + (4 * units + tl.arange(0, 4)), inside, 0)
    pairs = (words >> BITS * tl.arange(0, PLACES)[:, None]) & ((2**BITS - 1) * BOTH_HALVES)
    return tl.reshape(pairs, (rows.shape[0], STEP // 2))


@triton.jit
def look_up(pairs: Tensor, FIRST_EIGHT: tl.constexpr, LAST_EIGHT: tl.constexpr) -> Tensor:
    """The table is a byte for each code, in two 64-bit constants."""
    levels = tl.zeros_like(pairs)
    for shift in tl.static_range(0, 32, 16):
        codes = pairs >> shift
        eight = tl.where((codes & 8) == 0, tl.full((), FIRST_EIGHT, tl.uint64), tl.full((), LAST_EIGHT, tl.uint64))
        levels |= ((eight >> (8 * (codes & 7)).to(tl.uint64)).to(tl.int32) & 0xFF) << shift
    return levels


@triton.jit
def dequantize(pairs: Tensor, scale_words: Tensor, CODING: tl.constexpr, DTYPE: tl.constexpr) -> Tensor:
    """Two at a time if the scales have the product's type, and else in float32. Either way it rounds once."""
    COLUMNS: tl.constexpr = pairs.shape[0]
    STEP: tl.constexpr = 2 * pairs.shape[1]
    SCALE_TYPE: tl.constexpr = tl.bfloat16 if CODING.has_bfloat16_scales else tl.float16
    HAS_SMALL_LEVELS: tl.constexpr = CODING.bits < 8 and CODING.table is None
    if DTYPE == tl.bfloat16 and SCALE_TYPE == tl.bfloat16 and HAS_SMALL_LEVELS:
        levels = halves(pairs | BFLOAT16_OF_128 * BOTH_HALVES, tl.bfloat16) - (128.0 + CODING.zero)
    else:
        levels = halves(pairs | FLOAT16_OF_1024 * BOTH_HALVES, tl.float16) - (1024.0 + CODING.zero)
    if levels.dtype != DTYPE or SCALE_TYPE != DTYPE:
        levels = levels.to(tl.float32)

    NUM_GROUPS: tl.constexpr = scale_words.shape[1] * scale_words.shape[2]
    levels = tl.reshape(levels, (COLUMNS, scale_words.shape[1], scale_words.shape[2], STEP // NUM_GROUPS))
    scales = low_half(scale_words, SCALE_TYPE).to(levels.dtype)
    if CODING.has_offsets:
        values = tl.fma(levels, scales, low_half(scale_words >> 16, SCALE_TYPE).to(levels.dtype))
    else:
        values = levels * scales
    return tl.reshape(values.to(DTYPE), (COLUMNS, STEP))


@triton.jit
def halves(pairs: Tensor, TYPE: tl.constexpr) -> Tensor:
    return low_half(pairs[:, :, None] >> 16 * tl.arange(0, 2), TYPE)


@triton.jit
def low_half(words: Tensor, TYPE: tl.constexpr) -> Tensor:
    return words.to(tl.int16).to(TYPE, bitcast=True)


@triton.constexpr_function
def high_start(coding: Coding, depth: int) -> int:
    return coding.layout(depth).high_start


@triton.constexpr_function
def low_start(coding: Coding, depth: int) -> int:
    return coding.layout(depth).low_start


@triton.constexpr_function
def table_word(coding: Coding, index: int) -> int:
    assert coding.table
    return int.from_bytes(bytes(coding.table[8 * index : 8 * index + 8]), "little")
