"""A tile is a tuple of Vectors, one for each of a few rows, that stays in registers.

It may hold integers in its floats' bits: a lane is then a pair of int16s, or the int32 sum of such pairs' products.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .codegen import FLOATS, I8, I32, I64, INTS, SHORTS, Definition, broadcast, call, define, multiply_add, shuffle
from .target import LANES, has_feature
from .vectors import VECTOR, operands


def _row_address(b: Any, start: Any, stride: Any, row: int) -> Any:
    return b.gep(start, [b.mul(stride, I64(row))], inbounds=True)


@intrinsic
def zeros(_: Any, rows: Any) -> Definition:
    """A tile as long as the tuple `rows`."""
    return define(types.UniTuple(VECTOR, rows.count), [rows], lambda b, _: ir.ArrayType(FLOATS, rows.count)(None))


@intrinsic
def store_tile(_: Any, y: Any, stride: Any, tile: Any) -> Definition:
    def emit(b: Any, y: Any, stride: Any, sums: Any) -> None:
        for row in range(tile.count):
            address = b.bitcast(_row_address(b, y, stride, row), FLOATS.as_pointer())
            b.store(b.extract_value(sums, row), address, align=4)

    return define(types.void, [y, types.int64, tile], emit)


@intrinsic
def load_tile(_: Any, rows: Any, y: Any, stride: Any) -> Definition:
    """A tile as long as the tuple `rows`."""

    def emit(b: Any, _: Any, y: Any, stride: Any) -> Any:
        # LLVM would otherwise keep what was last stored there, and with no registers for it, store it twice.
        b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        sums = ir.ArrayType(FLOATS, rows.count)(None)
        for row in range(rows.count):
            address = b.bitcast(_row_address(b, y, stride, row), FLOATS.as_pointer())
            sums = b.insert_value(sums, b.load(address, align=4), row)
        return sums

    return define(types.UniTuple(VECTOR, rows.count), [rows, y, types.int64], emit)


@intrinsic
def accumulate(_: Any, tile: Any, x: Any, stride: Any, vector: Any) -> Definition:
    """tile[row] + x[row * stride] * vector, for each row."""

    def emit(b: Any, sums: Any, x: Any, stride: Any, vector: Any) -> Any:
        for row in range(tile.count):
            factor = broadcast(b, b.load(_row_address(b, x, stride, row)))
            sums = b.insert_value(sums, multiply_add(b, factor, vector, b.extract_value(sums, row)), row)
        return sums

    return define(tile, [tile, x, types.int64, VECTOR], emit)


@intrinsic
def accumulate_pairs(_: Any, tile: Any, x: Any, stride: Any, pairs: Any) -> Definition:
    """As `accumulate`, for integers."""

    def emit(b: Any, sums: Any, x: Any, stride: Any, pairs: Any) -> Any:
        for row in range(tile.count):
            pair = b.load(b.bitcast(_row_address(b, x, stride, row), I32.as_pointer()))
            factors = b.bitcast(broadcast(b, pair), SHORTS)
            before = b.bitcast(b.extract_value(sums, row), INTS)
            after = _add_pair_products(b, before, factors, b.bitcast(pairs, SHORTS))
            sums = b.insert_value(sums, b.bitcast(after, FLOATS), row)
        return sums

    return define(tile, [tile, x, types.int64, VECTOR], emit)


def _add_pair_products(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """With VNNI, LLVM fuses x86's multiplication with the add."""
    is_wide = LANES == 32
    if has_feature("avx2") and is_wide == has_feature("avx512bw"):
        name = "llvm.x86.avx512.pmaddw.d.512" if is_wide else "llvm.x86.avx2.pmadd.wd"
        register = ir.VectorType(I32, LANES // 2)
        halves = [range(LANES), range(LANES, 2 * LANES)]
        low, high = (call(b, name, register, shuffle(b, x, x, half), shuffle(b, y, y, half)) for half in halves)
        return b.add(sums, shuffle(b, low, high, range(LANES)))
    for members in range(0, 2 * LANES, 2), range(1, 2 * LANES, 2):
        wide_x = b.sext(shuffle(b, x, x, members), INTS)
        wide_y = b.sext(shuffle(b, y, y, members), INTS)
        sums = b.add(sums, b.mul(wide_x, wide_y))
    return sums


@intrinsic
def add_scaled(_: Any, tile: Any, integers: Any, x: Any, stride: Any, scales: Any) -> Definition:
    """tile[row] + integers[row] * scales * x[row * stride], for each row."""

    def emit(b: Any, sums: Any, integers: Any, x: Any, stride: Any, scales: Any) -> Any:
        for row in range(tile.count):
            values = b.sitofp(b.bitcast(b.extract_value(integers, row), INTS), FLOATS)
            scaled = b.fmul(values, scales)
            factor = broadcast(b, b.load(_row_address(b, x, stride, row)))
            sums = b.insert_value(sums, multiply_add(b, scaled, factor, b.extract_value(sums, row)), row)
        return sums

    return define(tile, [tile, tile, x, types.int64, *operands(scales)], emit)


@intrinsic
def join_bytes(_: Any, high: Any, low: Any) -> Definition:
    """Pairs of 15 bits, from two runs of 2 * LANES bytes. Their order is what x86 unpacks in one instruction."""

    def emit(b: Any, *addresses: Any) -> Any:
        run = ir.VectorType(I8, 2 * LANES).as_pointer()
        high, low = (b.load(b.bitcast(address, run), align=1) for address in addresses)
        order = [run_start + byte_of(word) for word in range(2 * LANES) for run_start in (0, 2 * LANES)]
        words = b.bitcast(shuffle(b, low, high, order), SHORTS)
        return b.bitcast(b.ashr(words, SHORTS(1)), FLOATS)

    return define(VECTOR, [high, low], emit)


def byte_of(word: int) -> int:
    """Where `join_bytes` finds one of the 2 * LANES int16s in each run: x86 unpacks within each 16 bytes."""
    register, place = divmod(word, LANES)
    return place // 8 * 16 + register * 8 + place % 8
