"""Products of quantized weights' codes and int8 activations, on x86's instructions for bytes where it has them.

A slice is SLICE steps of depth, for LANES columns. It is stored as runs of 4 * LANES bytes, in which each column has
a quad: four neighbours along the depth, as one int32. With 8 bits, a run is one quad. With fewer, each of the first
four runs has the low four bits of two quads, and any further run has the higher bits of as many quads as fit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .codegen import FLOATS, I8, I16, I32, I64, INTS, Definition, broadcast, call, define, multiply_add, shuffle
from .target import LANES, has_feature
from .vectors import VECTOR

SLICE = 32
QUADS = SLICE // 4
RUN_BYTES = 4 * LANES
EACH_BYTE = 0x01010101
LARGEST_ACTIVATION = 127

# A slice of one row's activations, in floats: its quads, their scale, and the sums of its halves and of all of it.
SCALE_AT = QUADS
HALF_SUMS_AT = QUADS + 1
SUM_AT = QUADS + 3
SLICE_FLOATS = QUADS + 4

REGISTER_LANES = LANES // 2
REGISTER = ir.VectorType(I32, REGISTER_LANES)
REGISTER_OF_SHORTS = ir.VectorType(I16, 2 * REGISTER_LANES)
REGISTER_OF_BYTES = ir.VectorType(I8, 4 * REGISTER_LANES)

IS_WIDE = LANES == 32
HAS_BYTE_PRODUCTS = has_feature("avx2") and has_feature("avx512bw") == IS_WIDE
HAS_VNNI = HAS_BYTE_PRODUCTS and has_feature("avx512vnni" if IS_WIDE else "avxvnni")


class Coding(NamedTuple):
    """What a kernel is compiled for."""

    bits: int
    group: int = SLICE  # that shares a scale and an offset: a slice, or half of one
    has_table: bool = False

    @property
    def largest_level(self) -> int:
        return 255 if self.has_table else 2**self.bits - 1

    @property
    def is_in_digits(self) -> bool:
        """Without VNNI, two products of a large level would overflow an int16, so it is split in base 16."""
        return HAS_BYTE_PRODUCTS and not HAS_VNNI and self.largest_level > 127

    @property
    def most_rows(self) -> int:
        """At once, so that their sums stay in registers. Plain AVX2 needs some of its 16 for the products."""
        if IS_WIDE or HAS_VNNI:
            return 6
        return 4 if self.is_in_digits else 5


def slice_adder(coding: Coding) -> Any:
    """Make `add_slice(rows, codes, table, factors, x, y, y_stride)`, which adds a slice's products to each row of y.

    `rows` is a tuple of that length. `factors` has a Vector of scales and one of offsets for each group. The rows of
    `x` are SLICE_FLOATS apart.
    """
    groups = SLICE // coding.group

    @intrinsic
    def add_slice(_: Any, rows: Any, codes: Any, table: Any, factors: Any, x: Any, y: Any, y_stride: Any) -> Definition:
        def emit(b: Any, _: Any, codes: Any, table: Any, factors: Any, x: Any, y: Any, y_stride: Any) -> None:
            def activation(row: int, at: int) -> Any:
                return b.gep(x, [I64(row * SLICE_FLOATS + at)], inbounds=True)

            for group in range(groups):
                sums = _Sums(b, rows.count, coding)
                for quad in range(group * QUADS // groups, (group + 1) * QUADS // groups):
                    levels = [_levels(b, coding, codes, table, quad, half) for half in range(2)]
                    sums.add(levels, lambda row, quad=quad: _load(b, activation(row, quad), I32))  # type: ignore[misc]
                scales, offsets = (_load(b, b.gep(factors, [I64((2 * group + n) * LANES)]), FLOATS) for n in range(2))
                sum_at = SUM_AT if groups == 1 else HALF_SUMS_AT + group
                for row in range(rows.count):
                    scaled = b.fmul(b.sitofp(sums.of(row), FLOATS), scales)
                    shifted = multiply_add(b, offsets, broadcast(b, b.load(activation(row, sum_at))), scaled)
                    row_scale = broadcast(b, b.load(activation(row, SCALE_AT)))
                    total = b.bitcast(b.gep(y, [b.mul(y_stride, I64(row))], inbounds=True), FLOATS.as_pointer())
                    b.store(multiply_add(b, shifted, row_scale, b.load(total, align=4)), total, align=4)

        return define(types.void, [rows, codes, table, factors, x, y, types.int64], emit)

    return add_slice


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def _levels(b: Any, coding: Coding, codes: Any, table: Any, quad: int, half: int) -> Any:
    """A register of unsigned bytes: one quad of half the columns."""

    def field(run: int, lowest_bit: int, count: int, moved_to: int = 0) -> Any:
        words = _load(b, b.gep(codes, [I64(run * RUN_BYTES + half * RUN_BYTES // 2)], inbounds=True), REGISTER)
        if count == 8:
            return words
        distance = REGISTER(abs(lowest_bit - moved_to))
        moved = b.lshr(words, distance) if lowest_bit > moved_to else b.shl(words, distance)
        return b.and_(moved, REGISTER(EACH_BYTE * ((2**count - 1) << moved_to)))

    if coding.bits == 8:
        return field(quad, 0, 8)
    low_bits = field(quad // 2, quad % 2 * 4, 4)
    if coding.has_table:
        return _look_up(b, table, low_bits)
    if coding.bits == 4:
        return low_bits
    num_high_bits = coding.bits - 4
    run, lowest_bit = divmod(quad * num_high_bits, 8)
    return b.or_(low_bits, field(4 + run, lowest_bit, num_high_bits, moved_to=4))


def _look_up(b: Any, table: Any, codes: Any) -> Any:
    entries = _load(b, table, ir.VectorType(I8, 16))
    indices = b.bitcast(codes, REGISTER_OF_BYTES)
    if HAS_BYTE_PRODUCTS:
        repeated = shuffle(b, entries, entries, [index % 16 for index in range(REGISTER_OF_BYTES.count)])
        name = "llvm.x86.avx512.pshuf.b.512" if IS_WIDE else "llvm.x86.avx2.pshuf.b"
        return b.bitcast(call(b, name, REGISTER_OF_BYTES, repeated, indices), REGISTER)
    found = REGISTER_OF_BYTES(None)
    for index in range(REGISTER_OF_BYTES.count):
        found = b.insert_element(found, b.extract_element(entries, b.extract_element(indices, I32(index))), I32(index))
    return b.bitcast(found, REGISTER)


class _Sums:
    """Exact int32 sums of levels times activations, for each row and each half of the columns.

    Without VNNI, pairs of products are summed in int16s for as long as they cannot overflow.
    """

    def __init__(self, b: Any, rows: int, coding: Coding) -> None:
        self.b = b
        self.rows = rows
        self.is_in_digits = coding.is_in_digits
        self.most_pending = 2**15 // (2 * LARGEST_ACTIVATION * (15 if self.is_in_digits else coding.largest_level))
        self.num_pending = 0
        self.pending: dict[tuple[int, int, int], Any] = {}  # by row, half and what the digit is worth
        self.sums = {(row, half): REGISTER(0) for row in range(rows) for half in range(2)}

    def add(self, levels: list[Any], quad_of: Callable[[int], Any]) -> None:
        b = self.b
        for row in range(self.rows):
            lone = b.insert_element(REGISTER(None), quad_of(row), I32(0))
            activations = b.shuffle_vector(lone, lone, REGISTER(None))
            for half in range(2):
                if HAS_VNNI:
                    name = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}"
                    sums = call(b, name, REGISTER, self.sums[row, half], levels[half], activations)
                    self.sums[row, half] = sums if IS_WIDE else _in_order(b, sums)
                elif HAS_BYTE_PRODUCTS:
                    self._add_pairs(row, half, levels[half], activations)
                else:
                    self.sums[row, half] = b.add(self.sums[row, half], _plain_products(b, levels[half], activations))
        self.num_pending += 1
        if self.num_pending == self.most_pending:
            self._widen()

    def of(self, row: int) -> Any:
        self._widen()
        return shuffle(self.b, self.sums[row, 0], self.sums[row, 1], range(LANES))

    def _add_pairs(self, row: int, half: int, levels: Any, activations: Any) -> None:
        b = self.b
        digits = {1: levels}
        if self.is_in_digits:
            mask = REGISTER(15 * EACH_BYTE)
            digits = {1: b.and_(levels, mask), 16: b.and_(b.lshr(levels, REGISTER(4)), mask)}
        name = "llvm.x86.avx512.pmaddubs.w.512" if IS_WIDE else "llvm.x86.avx2.pmadd.ub.sw"
        for worth, digit in digits.items():
            operands = b.bitcast(digit, REGISTER_OF_BYTES), b.bitcast(activations, REGISTER_OF_BYTES)
            pairs = call(b, name, REGISTER_OF_SHORTS, *operands)
            if (row, half, worth) in self.pending:
                pairs = _in_order(b, b.add(self.pending[row, half, worth], pairs))
            self.pending[row, half, worth] = pairs

    def _widen(self) -> None:
        name = "llvm.x86.avx512.pmaddw.d.512" if IS_WIDE else "llvm.x86.avx2.pmadd.wd"
        for (row, half, worth), pairs in self.pending.items():
            quads = call(self.b, name, REGISTER, pairs, REGISTER_OF_SHORTS(worth))
            self.sums[row, half] = self.b.add(self.sums[row, half], quads)
        self.pending.clear()
        self.num_pending = 0


def _in_order(b: Any, register: Any) -> Any:
    """The same value, which LLVM must now have worked out. It would else go row by row, and run out of registers."""
    return b.asm(ir.FunctionType(register.type, [register.type]), "", "=v,0", [register], side_effect=True)


def _plain_products(b: Any, levels: Any, activations: Any) -> Any:
    sums = REGISTER(0)
    for byte in range(4):
        level = b.and_(b.lshr(levels, REGISTER(8 * byte)), REGISTER(255))
        activation = b.ashr(b.shl(activations, REGISTER(24 - 8 * byte)), REGISTER(24))
        sums = b.add(sums, b.mul(level, activation))
    return sums


@intrinsic
def load_bfloat16(_: Any, pointer: Any) -> Definition:
    def emit(b: Any, address: Any) -> Any:
        high_halves = b.zext(_load(b, address, ir.VectorType(I16, LANES)), INTS)
        return b.bitcast(b.shl(high_halves, INTS(16)), FLOATS)

    return define(VECTOR, [pointer], emit)
