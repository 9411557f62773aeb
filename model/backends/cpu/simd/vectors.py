"""A Vector is LANES float32s. It takes arithmetic and comparison operators, with a scalar on either side.

Nothing here lets the compiler reorder a sum.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .codegen import (
    FLOATS,
    I1,
    I32,
    I64,
    INTS,
    Definition,
    broadcast,
    call,
    define,
    define_operator,
    multiply_add,
    shuffle,
)
from .pointers import ELEMENTS
from .target import LANES

Vector = Any
MANTISSA_BITS = 23


class VectorType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


VECTOR = VectorType("Vector")
MASK = VectorType("Mask")  # what a comparison gives


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS if kind == VECTOR else ir.VectorType(I1, LANES))


def operands(*kinds: Any) -> list[Any]:
    """The types to declare for arguments that may each be a Vector or a number."""
    return [kind if kind == VECTOR else types.float32 for kind in kinds]


@intrinsic
def load(_: Any, pointer: Any) -> Definition:
    """Convert LANES elements to floats."""

    def emit(b: Any, address: Any) -> Any:
        kind = ir.VectorType(ELEMENTS[pointer.element], LANES)
        values = b.load(b.bitcast(address, kind.as_pointer()), align=2)
        return b.fpext(values, FLOATS) if pointer.is_float else b.sitofp(values, FLOATS)

    return define(VECTOR, [pointer], emit)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Definition:
    """Integers are rounded to the nearest."""

    def emit(b: Any, address: Any, vector: Any) -> None:
        kind = ir.VectorType(ELEMENTS[pointer.element], LANES)
        if pointer.is_float:
            narrow = b.fptrunc(vector, kind)
        else:
            rounded = call(b, f"llvm.rint.v{LANES}f32", FLOATS, vector)
            narrow = b.trunc(b.fptosi(rounded, INTS), kind)
        b.store(narrow, b.bitcast(address, kind.as_pointer()), align=2)

    return define(types.void, [pointer, *operands(vector)], emit)


@intrinsic
def splat(_: Any, value: Any) -> Definition:
    return define(VECTOR, [types.float32], lambda b, vector: vector)


@intrinsic
def lane_numbers(_: Any) -> Definition:
    return define(VECTOR, [], lambda b: FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def lanes_of_bits(_: Any, bits: Any) -> Definition:
    """The mask whose lane j is bit j."""

    def emit(b: Any, bits: Any) -> Any:
        own_bit = INTS([-(2**31) if lane == 31 else 1 << lane for lane in range(LANES)])
        masked = b.and_(broadcast(b, b.trunc(bits, I32)), own_bit)
        return b.icmp_unsigned("!=", masked, INTS(None))

    return define(MASK, [types.int64], emit)


@intrinsic
def bits_of_lanes(_: Any, mask: Any) -> Definition:
    return define(types.int64, [MASK], lambda b, mask: b.zext(b.bitcast(mask, ir.IntType(LANES)), I64))


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Definition:
    """Its index."""
    return define(types.int64, [types.int64], lambda b, bits: b.cttz(bits, I1(0)))


def _define_operators(result: VectorType, emit: Callable[..., Any], *operators: Any) -> None:
    for each in operators:
        for classes in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            define_operator(each, lambda x, y: define(result, operands(x, y), emit), *classes)


_define_operators(VECTOR, ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operators(VECTOR, ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operators(VECTOR, ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operators(VECTOR, ir.IRBuilder.fdiv, operator.truediv)
_define_operators(MASK, lambda b, x, y: b.fcmp_ordered("<", x, y), operator.lt)
_define_operators(MASK, lambda b, x, y: b.fcmp_ordered(">", x, y), operator.gt)
_define_operators(MASK, lambda b, x, y: b.fcmp_ordered(">=", x, y), operator.ge)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _smaller(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


# As on x86, a NaN on either side gives the second operand.
maximum = intrinsic(lambda _, x, y: define(VECTOR, operands(x, y), _larger))
minimum = intrinsic(lambda _, x, y: define(VECTOR, operands(x, y), _smaller))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Definition:
    """x * y + z, rounded once."""
    return define(VECTOR, operands(x, y, z), multiply_add)


@intrinsic
def where(_: Any, mask: Any, x: Any, y: Any) -> Definition:
    return define(VECTOR, [MASK, *operands(x, y)], ir.IRBuilder.select)


@intrinsic
def low_bits_as_exponent(_: Any, x: Any) -> Definition:
    """The float whose exponent field is the lowest bits of x's mantissa."""
    return define(VECTOR, [VECTOR], lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTS), INTS(MANTISSA_BITS)), FLOATS))


def _reduction(combine: Callable[..., Any]) -> Any:
    """Combine a vector's halves until one lane is left."""

    def emit(b: Any, x: Any) -> Any:
        while x.type.count > 1:
            half = x.type.count // 2
            x = combine(b, shuffle(b, x, x, range(half)), shuffle(b, x, x, range(half, 2 * half)))
        return b.extract_element(x, I32(0))

    return intrinsic(lambda _, x: define(types.float32, [VECTOR], emit))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_larger)
