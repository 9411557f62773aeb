"""Unpack GGUF's blocks into the one quantized form, with their values as they are.

numpy is fast only along long runs of bytes. So a field is first copied out of all the blocks, and then worked on whole.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ...program.quantized import Format, Quantized

Fields = dict[str, np.ndarray]  # uint8 and flat: the bytes of each field, from every block in turn

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values

SMALL = Format(bits=4, group=32, span=32)
LARGE = Format(bits=4, group=32, span=256, has_multipliers=True)
LARGE_WITH_OFFSETS = replace(LARGE, has_offsets=True, has_offset_multipliers=True)
IQ4_TABLE = tuple(level + 128 for level in IQ4_LEVELS)
FP4_TABLE = tuple(level + 12 for level in FP4_LEVELS)


class BlockType:
    """`layout` has the bytes of each field of a block, in order. `decode` gives a Quantized's fields from those."""

    def __init__(self, form: Format, decode: Callable[[Fields], Fields], **layout: int) -> None:
        self.format = form
        self.decode = decode
        self.block = np.dtype([(name, f"V{size}") for name, size in layout.items()])

    def unpack(self, rows: np.ndarray) -> Quantized:
        blocks = rows.reshape(-1).view(self.block)
        fields = {name: blocks[name].copy().view(np.uint8) for name in self.block.names or ()}
        dtypes = {"codes": torch.uint8, "scales": self.format.scale_dtype, "offsets": self.format.scale_dtype}
        tensors = {
            name: torch.from_numpy(values.view(np.uint8).reshape(len(rows), -1)).view(dtypes.get(name, torch.int8))
            for name, values in self.decode(fields).items()
        }
        return Quantized(self.format, **tensors)


def spread(packed: np.ndarray, bits: int, run: int, shift: int = 0) -> np.ndarray:
    """A byte for each value of `bits` bits, moved up by `shift`.

    Each `run` of bytes gives the lowest values of all its bytes first, and then the next.
    """
    per_byte = 8 // bits
    pairs = packed.view(np.uint16)  # x86 has no shift of single bytes
    mask = ((1 << bits) - 1 << shift) * 0x0101
    runs = np.empty((len(packed) // run, per_byte), f"V{run}")
    for index in range(per_byte):
        down = index * bits - shift
        moved = pairs >> down if down >= 0 else pairs << -down
        moved &= mask
        runs[:, index] = moved.view(runs.dtype)
    return runs.reshape(-1).view(np.uint8)


def negated(halves: np.ndarray) -> np.ndarray:
    return halves.view(np.uint16) ^ 0x8000


def decode_small(fields: Fields) -> Fields:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    codes = spread(fields.pop("low"), bits=4, run=16)
    if "high" in fields:
        fifth_bits = np.unpackbits(fields.pop("high"), bitorder="little")
        codes |= (fifth_bits.view(np.uint16) << 4).view(np.uint8)
    return fields | {"codes": codes}


def decode_q8_0(fields: Fields) -> Fields:
    return {"codes": fields["signed"] ^ 0x80, "scales": fields["scales"]}


def decode_mxfp4(fields: Fields) -> Fields:
    return {"codes": spread(fields["low"], bits=4, run=16), "scales": mxfp4_scales(fields["exponents"])}


def mxfp4_scales(exponents: np.ndarray) -> np.ndarray:
    """The bits of a bfloat16 of 2 ** (exponent - 128), which is half the format's scale, as the levels are doubled."""
    exponents = exponents.astype(np.uint16)
    return np.where(exponents < 2, 0x20 << (exponents & 1), (exponents - 1) << 7)  # the least two are subnormal


def decode_q2_k(fields: Fields) -> Fields:
    return {
        "codes": spread(fields["low"], bits=2, run=32),
        "scales": fields["scales"],
        "multipliers": fields["multipliers"] & 15,
        "offsets": negated(fields["minimums"]),
        "offset_multipliers": fields["multipliers"] >> 4,
    }


def decode_q3_k(fields: Fields) -> Fields:
    codes = spread(fields["low"], bits=2, run=32)
    codes |= spread(fields["high"], bits=1, run=32, shift=2)
    multipliers = spread(fields["low_multipliers"], bits=4, run=8)
    multipliers |= spread(fields["high_multipliers"], bits=2, run=4, shift=4)
    return {"codes": codes, "scales": fields["scales"], "multipliers": multipliers - 32}


def decode_q4_k(fields: Fields) -> Fields:
    """And Q5_K."""
    codes = spread(fields["low"], bits=4, run=32)
    if "high" in fields:
        codes |= spread(fields["high"], bits=1, run=32, shift=4)
    for_scales, for_minimums, shared = fields["multipliers"].view(np.uint32).reshape(-1, 3).T
    return {
        "codes": codes,
        "scales": fields["scales"],
        "multipliers": six_bit_multipliers(for_scales, shared),
        "offsets": negated(fields["minimums"]),
        "offset_multipliers": six_bit_multipliers(for_minimums, shared >> 4),
    }


def six_bit_multipliers(own: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Four lie in the low bits of `own`'s bytes. The other four have their top two bits above those."""
    first = own & 0x3F3F3F3F
    last = shared & 0x0F0F0F0F | own >> 2 & 0x30303030
    return np.stack([first, last], axis=1)


def decode_q6_k(fields: Fields) -> Fields:
    codes = spread(fields.pop("low"), bits=4, run=64)
    codes |= spread(fields.pop("high"), bits=2, run=32, shift=4)
    return fields | {"codes": codes}


def decode_iq4_xs(fields: Fields) -> Fields:
    multipliers = spread(fields["low_multipliers"], bits=4, run=1)
    multipliers |= spread(fields["high_multipliers"], bits=2, run=1, shift=4)
    return {"codes": spread(fields["low"], bits=4, run=16), "scales": fields["scales"], "multipliers": multipliers - 32}


BLOCK_TYPES = {
    "Q4_0": BlockType(replace(SMALL, zero=8), decode_small, scales=2, low=16),
    "Q4_1": BlockType(replace(SMALL, has_offsets=True), decode_small, scales=2, offsets=2, low=16),
    "Q5_0": BlockType(replace(SMALL, bits=5, zero=16), decode_small, scales=2, high=4, low=16),
    "Q5_1": BlockType(replace(SMALL, bits=5, has_offsets=True), decode_small, scales=2, offsets=2, high=4, low=16),
    "Q8_0": BlockType(replace(SMALL, bits=8, zero=128), decode_q8_0, scales=2, signed=32),
    "IQ4_NL": BlockType(replace(SMALL, zero=128, table=IQ4_TABLE), decode_small, scales=2, low=16),
    "MXFP4": BlockType(
        replace(SMALL, zero=12, table=FP4_TABLE, scale_dtype=torch.bfloat16), decode_mxfp4, exponents=1, low=16
    ),
    "Q2_K": BlockType(
        replace(LARGE_WITH_OFFSETS, bits=2, group=16), decode_q2_k, multipliers=16, low=64, scales=2, minimums=2
    ),
    "Q3_K": BlockType(
        replace(LARGE, bits=3, group=16, zero=4),
        decode_q3_k,
        high=32,
        low=64,
        low_multipliers=8,
        high_multipliers=4,
        scales=2,
    ),
    "Q4_K": BlockType(LARGE_WITH_OFFSETS, decode_q4_k, scales=2, minimums=2, multipliers=12, low=128),
    "Q5_K": BlockType(
        replace(LARGE_WITH_OFFSETS, bits=5), decode_q4_k, scales=2, minimums=2, multipliers=12, high=32, low=128
    ),
    "Q6_K": BlockType(
        replace(LARGE, bits=6, group=16, zero=32), decode_q6_k, low=128, high=64, multipliers=16, scales=2
    ),
    "IQ4_XS": BlockType(
        replace(LARGE, zero=128, table=IQ4_TABLE),
        decode_iq4_xs,
        scales=2,
        high_multipliers=2,
        low_multipliers=4,
        low=128,
    ),
}
