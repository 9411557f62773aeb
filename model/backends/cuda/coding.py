"""How a quantized weight is stored on the card. packing.py writes it, and kernels/weights.py reads it.

Each output has a row of int32 words: its scales, a plane with any high bits of its codes, and one with the low bits.

A plane is a series of units of eight 16-bit halves. Half h of a unit holds its codes h, h + 8, h + 16 and so on, from
the lowest bits up. So one shift and one mask of a word give two neighbours, which are then worked on as a pair.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch

from ...arithmetic import round_up
from ...options import BackendOptions
from ...program import int8
from ...program.ops import Experts
from ...program.program import Program
from ...program.quantized import Format
from ...program.weight import Weight

RUN = 128  # weights: a row is padded to whole runs, and each has whole units and whole words of scales
SMALLEST_GROUP = 16
SLICE = 32  # weights, that one thread unpacks
WORD_BITS = 32
UNIT_BITS = 128
SECTOR_WORDS = 8  # that the card reads at once
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}  # a code's low bits and its high bits


class RowLayout(NamedTuple):
    """In words."""

    high_start: int
    low_start: int
    size: int


@dataclass(frozen=True)
class Coding:
    """weight = scale * (level - zero) + offset, with a 16-bit scale and offset for each group."""

    bits: int
    group: int
    zero: int
    has_offsets: bool = False
    has_bfloat16_scales: bool = False  # or else float16
    table: tuple[int, ...] | None = None

    @property
    def low_bits(self) -> int:
        return PLANES[self.bits][0]

    @property
    def high_bits(self) -> int:
        return PLANES[self.bits][1]

    @property
    def unit_size(self) -> int:
        """The weights in a unit of its thinnest plane."""
        return UNIT_BITS // (self.high_bits or self.low_bits)

    @property
    def span(self) -> int:
        """Of a word, which holds a scale and its offset, or two scales. Triton fetches nothing narrower ahead."""
        return self.group if self.has_offsets else 2 * self.group

    @property
    def slice_size(self) -> int:
        """The weights that a thread loads a word of scales for."""
        return min(self.span, SLICE)

    @property
    def bytes_in_flight(self) -> float:
        """For each weight, in a product's pipeline."""
        return self.bits / 8 + WORD_BITS / 8 / self.slice_size

    def layout(self, depth: int) -> RowLayout:
        padded = round_up(depth, RUN)
        high_start = round_up(padded // self.span, SECTOR_WORDS)
        low_start = high_start + padded * self.high_bits // WORD_BITS
        return RowLayout(high_start, low_start, size=low_start + padded * self.low_bits // WORD_BITS)


INT8 = Coding(bits=8, group=int8.GROUP, zero=128)


def stacks_of(program: Program) -> list[list[Weight]]:
    """A layer's experts lie end to end, so that one kernel finds them all from the first. Other weights lie alone."""
    stacks = [list(stack) for op in program.ops if isinstance(op, Experts) for stack in (op.ups, op.downs)]
    stacked = {weight for stack in stacks for weight in stack}
    return stacks + [[weight] for weight in program.weights if weight not in stacked]


def choose_coding(stack: list[Weight], options: BackendOptions) -> Coding | None:
    """None if it is to be stored as plain floats."""
    own = own_coding(stack) if options.dtype != "float32" else None
    return own or (INT8 if options.quantize == "int8" else None)


def own_coding(stack: list[Weight]) -> Coding | None:
    """The smallest that holds every part's own codes, if there is one. One kernel reads them all."""
    if not all(weight.parts for weight in stack):
        return None
    formats = {part.format for weight in stack for part in weight.parts}
    scale_dtypes = {form.scale_dtype for form in formats}
    zero = max(form.zero for form in formats)
    tables = {(form.table, form.zero) for form in formats}
    table = next(iter(formats)).table if len(tables) == 1 else None
    highest_code = len(table) - 1 if table else zero + max(highest_level(form) - form.zero for form in formats)
    bits = min((bits for bits in PLANES if highest_code < 2**bits), default=None)
    has_offsets = any(form.has_offsets for form in formats)
    groups = [form.group for form in formats if form.group < stack[0].depth]
    group = gcd(RUN if has_offsets else RUN // 2, *groups)
    if bits is None or group < SMALLEST_GROUP or scale_dtypes not in ({torch.float16}, {torch.bfloat16}):
        return None
    return Coding(bits, group, zero, has_offsets, torch.bfloat16 in scale_dtypes, table)


def highest_level(form: Format) -> int:
    return max(form.table) if form.table else 2**form.bits - 1


def bytes_on_card(program: Program, options: BackendOptions, item_size: int) -> int:
    total = 0
    for stack in stacks_of(program):
        coding = choose_coding(stack, options)
        depth = stack[0].depth
        row_bytes = torch.int32.itemsize * coding.layout(depth).size if coding else item_size * depth
        total += len(stack) * stack[0].width * row_bytes
    return total
