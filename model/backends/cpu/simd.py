"""Vectors, pointers and atomics for numba. Only this file builds LLVM IR; the kernels read as Python.

A `Vector` is two hardware registers of float32 (four on NEON). It takes arithmetic and comparison
operators, with a scalar on either side. Nothing here lets the compiler reorder a sum.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from llvmlite import binding, ir
from numba import config, from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import NativeValue, intrinsic, lower_builtin, models, overload, register_model, unbox

_features = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
_X86 = binding.get_process_triple().startswith("x86")
SUPPORTED = not _X86 or ("+fma" in _features and "+f16c" in _features)
LANES = 32 if "+avx512f" in _features else 16
LINE = 16  # floats in a line of the cache
TILE_ROWS = 12 if "+avx512f" in _features else 6  # as many vectors as leave a few registers over

Vector = Any
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS, SHORTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)
ELEMENTS = {"float32": F32, "float16": ir.HalfType(), "int8": I8, "int16": I16, "int32": I32, "int64": I64}


class VectorType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer[{element}]")


VECTOR, MASK = VectorType("Vector"), VectorType("Mask")


class Pointer:
    """An address and the type there. Kernels index it and add to it as in C, with no bounds check."""

    def __init__(self, address: int, element: str, owner: object) -> None:
        self.address, self._numba_type_ = address, PointerType(element)
        self.owner = owner  # a helper thread may still use the memory when all else has let go of it

    __add__: ClassVar[Callable[["Pointer", int], "Pointer"]]
    __getitem__: ClassVar[Callable[["Pointer", int], Any]]
    __setitem__: ClassVar[Callable[["Pointer", int, Any], None]]


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS if kind == VECTOR else ir.VectorType(ir.IntType(1), LANES))


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, ELEMENTS[kind.element].as_pointer())


@unbox(PointerType)
def _unbox_pointer(kind: PointerType, pointer: Any, context: Any) -> NativeValue:
    address = context.pyapi.object_getattr_string(pointer, "address")
    value = context.pyapi.long_as_voidptr(address)
    context.pyapi.decref(address)
    return NativeValue(context.builder.bitcast(value, ELEMENTS[kind.element].as_pointer()))


def _typed(result: Any, arguments: list[Any], emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic's signature and code, from `emit(builder, *values)`. A number given for a vector is splatted."""

    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> Any:
        values = [_splat(b, v) if kind == types.float32 else v for v, kind in zip(values, arguments, strict=True)]
        value = emit(b, *values)
        return context.get_dummy_value() if result == types.void else value

    return result(*arguments), generate


def _operator(function: Any, define: Callable[..., Any], *classes: type) -> None:
    """Make an operator the intrinsic `define` for arguments of these classes."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, kinds: list[Any], _: Any) -> Any:
            return define(*kinds)[0] if all(map(isinstance, kinds, classes)) else None

    infer_global(function)(Template)
    lower_builtin(function, *classes)(lambda context, b, sig, values: define(*sig.args)[1](context, b, sig, values))


def _operands(*kinds: Any) -> list[Any]:
    return [kind if kind == VECTOR else types.float32 for kind in kinds]


def _splat(b: Any, scalar: Any) -> Any:
    lane = b.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return b.shuffle_vector(lane, lane, INTS(None))


def _pick(b: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _call(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


# Pointers


def _pointer_to(element: str) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        kind = ELEMENTS[element].as_pointer()
        if isinstance(address, PointerType):
            return _typed(PointerType(element), [address], lambda b, address: b.bitcast(address, kind))
        return _typed(PointerType(element), [types.int64], lambda b, address: b.inttoptr(address, kind))

    return cast


floats, ints, longs = _pointer_to("float32"), _pointer_to("int32"), _pointer_to("int64")
as_halves, as_shorts, as_bytes = _pointer_to("float16"), _pointer_to("int16"), _pointer_to("int8")


def by_precision(in_floats: Any, in_integers: Any) -> Any:
    """Make `function(pointer, arguments)`, which calls the kernel that suits the pointer. Only that one is compiled."""

    def function(pointer: Pointer, arguments: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def choose(pointer: PointerType) -> Any:
        chosen = in_floats if pointer.element == "float32" else in_integers
        return lambda pointer, arguments: chosen(*arguments)

    overload(function, jit_options={"_nrt": False, "forceinline": True})(lambda pointer, arguments: choose(pointer))
    return function


def record_reader(dtype: Any) -> Any:
    """Make `read(address, index)`, which finds a record in an array of `dtype`."""

    def emit(b: Any, address: Any, index: Any) -> Any:
        kind = ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()
        return b.gep(b.inttoptr(address, kind), [index])

    return intrinsic(lambda _, address, index: _typed(from_dtype(dtype), [types.int64, types.int64], emit))


def _is_float(pointer: PointerType) -> bool:
    return "float" in pointer.element


def _advance(pointer: PointerType, count: Any) -> Any:
    return _typed(pointer, [pointer, types.int64], lambda b, start, count: b.gep(start, [count], inbounds=True))


def _read(pointer: PointerType, index: Any) -> Any:
    def emit(b: Any, start: Any, index: Any) -> Any:
        value = b.load(b.gep(start, [index], inbounds=True))
        return b.fpext(value, F32) if _is_float(pointer) else b.sext(value, I64)

    return _typed(types.float32 if _is_float(pointer) else types.int64, [pointer, types.int64], emit)


def _write(pointer: PointerType, index: Any, value: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> None:
        narrow = b.fptrunc if _is_float(pointer) else b.trunc
        b.store(narrow(values[2], ELEMENTS[pointer.element]), b.gep(values[0], [values[1]], inbounds=True))

    return types.void(pointer, types.int64, types.float32 if _is_float(pointer) else types.int64), generate


_operator(operator.add, _advance, PointerType, types.Integer)
_operator(operator.getitem, _read, PointerType, types.Integer)
_operator(operator.setitem, _write, PointerType, types.Integer, types.Number)


def _prefetcher(to_write: int, level: int) -> Any:
    def emit(b: Any, address: Any) -> None:
        address = b.bitcast(address, cgutils.voidptr_t)
        _call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(to_write), I32(4 - level), I32(1))

    return intrinsic(lambda _, pointer: _typed(types.void, [pointer], emit))


# Start bringing a line into the second-level cache, or into the first to write it. Any address is safe.
prefetch, prefetch_to_write = _prefetcher(0, level=2), _prefetcher(1, level=1)


# Vectors


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    def emit(b: Any, address: Any) -> Any:
        values = b.load(b.bitcast(address, ir.VectorType(ELEMENTS[pointer.element], LANES).as_pointer()), align=2)
        return b.sitofp(values, FLOATS) if pointer.element == "int32" else b.fpext(values, FLOATS)

    return _typed(VECTOR, [pointer], emit)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(b: Any, address: Any, vector: Any) -> None:
        kind = ir.VectorType(ELEMENTS[pointer.element], LANES)
        if pointer.element == "int16":
            narrow = b.trunc(b.fptosi(_call(b, f"llvm.rint.v{LANES}f32", FLOATS, vector), INTS), kind)
        else:
            narrow = b.fptrunc(vector, kind)
        b.store(narrow, b.bitcast(address, kind.as_pointer()), align=2)

    return _typed(types.void, [pointer, *_operands(vector)], emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _typed(VECTOR, [types.float32], lambda b, vector: vector)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _typed(VECTOR, [], lambda b: FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def lanes_of_bits(_: Any, bits: Any) -> Any:
    """The mask whose lane j is bit j."""

    def emit(b: Any, bits: Any) -> Any:
        single = INTS([-(2**31) if lane == 31 else 1 << lane for lane in range(LANES)])
        return b.icmp_unsigned("!=", b.and_(_splat(b, b.trunc(bits, I32)), single), INTS(None))

    return _typed(MASK, [types.int64], emit)


@intrinsic
def bits_of_lanes(_: Any, mask: Any) -> Any:
    return _typed(types.int64, [MASK], lambda b, mask: b.zext(b.bitcast(mask, ir.IntType(LANES)), I64))


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return _typed(types.int64, [types.int64], lambda b, bits: b.cttz(bits, ir.IntType(1)(0)))


def _binary(result: VectorType, emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x, y: _typed(result, _operands(x, y), emit))


def _define(result: VectorType, emit: Callable[..., Any], *operators: Any) -> None:
    for each in operators:
        for classes in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            _operator(each, lambda x, y: _typed(result, _operands(x, y), emit), *classes)


_define(VECTOR, ir.IRBuilder.fadd, operator.add, operator.iadd)
_define(VECTOR, ir.IRBuilder.fsub, operator.sub, operator.isub)
_define(VECTOR, ir.IRBuilder.fmul, operator.mul, operator.imul)
_define(VECTOR, ir.IRBuilder.fdiv, operator.truediv)
_define(MASK, lambda b, x, y: b.fcmp_ordered("<", x, y), operator.lt)
_define(MASK, lambda b, x, y: b.fcmp_ordered(">", x, y), operator.gt)
_define(MASK, lambda b, x, y: b.fcmp_ordered(">=", x, y), operator.ge)
# As on x86, a NaN on either side gives the second operand.
maximum = _binary(VECTOR, _larger)
minimum = _binary(VECTOR, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return _typed(VECTOR, _operands(x, y, z), _fma)


@intrinsic
def where(_: Any, mask: Any, x: Any, y: Any) -> Any:
    return _typed(VECTOR, [MASK, *_operands(x, y)], ir.IRBuilder.select)


@intrinsic
def low_bits_as_exponent(_: Any, x: Any) -> Any:
    """The float whose exponent field is the lowest bits of x's mantissa."""
    return _typed(VECTOR, [VECTOR], lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTS), INTS(23)), FLOATS))


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(b: Any, x: Any) -> Any:
        while (count := x.type.count) > 1:
            x = combine(b, _pick(b, x, x, range(count // 2)), _pick(b, x, x, range(count // 2, count)))
        return b.extract_element(x, I32(0))

    return intrinsic(lambda _, x: _typed(types.float32, [VECTOR], emit))


total, largest = _reduction(ir.IRBuilder.fadd), _reduction(_larger)


# Tiles: tuples of vectors, one a row, that stay in registers


def _row(b: Any, start: Any, stride: Any, row: int) -> Any:
    return b.gep(start, [b.mul(stride, I64(row))], inbounds=True)


@intrinsic
def zeros(_: Any, rows: Any) -> Any:
    """A tile as long as the tuple `rows`."""
    return _typed(types.UniTuple(VECTOR, rows.count), [rows], lambda b, _: ir.ArrayType(FLOATS, rows.count)(None))


@intrinsic
def accumulate(_: Any, tile: Any, x: Any, stride: Any, vector: Any) -> Any:
    """tile[row] + x[row * stride] * vector, for each row."""

    def emit(b: Any, sums: Any, x: Any, stride: Any, vector: Any) -> Any:
        for row in range(tile.count):
            factor = _splat(b, b.load(_row(b, x, stride, row)))
            sums = b.insert_value(sums, _fma(b, factor, vector, b.extract_value(sums, row)), row)
        return sums

    return _typed(tile, [tile, x, types.int64, VECTOR], emit)


@intrinsic
def store_tile(_: Any, y: Any, stride: Any, tile: Any) -> Any:
    def emit(b: Any, y: Any, stride: Any, sums: Any) -> None:
        for row in range(tile.count):
            address = b.bitcast(_row(b, y, stride, row), FLOATS.as_pointer())
            b.store(b.extract_value(sums, row), address, align=4)

    return _typed(types.void, [y, types.int64, tile], emit)


@intrinsic
def load_tile(_: Any, like: Any, y: Any, stride: Any) -> Any:
    def emit(b: Any, sums: Any, y: Any, stride: Any) -> Any:
        # LLVM would otherwise keep what was last stored there, and with no registers for it, store it twice.
        b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        for row in range(like.count):
            sums = b.insert_value(sums, b.load(b.bitcast(_row(b, y, stride, row), FLOATS.as_pointer()), align=4), row)
        return sums

    return _typed(like, [like, y, types.int64], emit)


# Integers, held in a float's bits: a lane is a pair of int16s, or the int32 sum of such pairs' products


@intrinsic
def join_bytes(_: Any, high: Any, low: Any) -> Any:
    """Pairs of 15 bits, from two runs of 2 * LANES bytes. Their order is what x86 unpacks in one instruction."""

    def emit(b: Any, *addresses: Any) -> Any:
        kind = ir.VectorType(I8, 2 * LANES).as_pointer()
        high, low = (b.load(b.bitcast(address, kind), align=1) for address in addresses)
        words = _pick(b, low, high, [byte_of(word) + run for word in range(2 * LANES) for run in (0, 2 * LANES)])
        return b.bitcast(b.ashr(b.bitcast(words, SHORTS), SHORTS(1)), FLOATS)

    return _typed(VECTOR, [high, low], emit)


def byte_of(word: int) -> int:
    """Where `join_bytes` finds one of the 2 * LANES int16s in each run."""
    return word % LANES // 8 * 16 + word // LANES * 8 + word % 8


def _add_pairs(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """With VNNI, LLVM fuses the multiplication and the add."""
    name = "llvm.x86.avx512.pmaddw.d.512" if "+avx512bw" in _features else "llvm.x86.avx2.pmadd.wd"
    if "+avx2" in _features and (LANES == 32) == ("+avx512bw" in _features):
        halves = [range(LANES), range(LANES, 2 * LANES)]
        kind = ir.VectorType(I32, LANES // 2)
        low, high = (_call(b, name, kind, _pick(b, x, x, half), _pick(b, y, y, half)) for half in halves)
        return b.add(sums, _pick(b, low, high, range(LANES)))
    for members in range(0, 2 * LANES, 2), range(1, 2 * LANES, 2):
        sums = b.add(sums, b.mul(*(b.sext(_pick(b, each, each, members), INTS) for each in (x, y))))
    return sums


@intrinsic
def accumulate_pairs(_: Any, tile: Any, x: Any, stride: Any, pairs: Any) -> Any:
    """As `accumulate`, for integers."""

    def emit(b: Any, sums: Any, x: Any, stride: Any, pairs: Any) -> Any:
        for row in range(tile.count):
            factors = b.bitcast(_splat(b, b.load(b.bitcast(_row(b, x, stride, row), I32.as_pointer()))), SHORTS)
            added = _add_pairs(b, b.bitcast(b.extract_value(sums, row), INTS), factors, b.bitcast(pairs, SHORTS))
            sums = b.insert_value(sums, b.bitcast(added, FLOATS), row)
        return sums

    return _typed(tile, [tile, x, types.int64, VECTOR], emit)


@intrinsic
def add_scaled(_: Any, tile: Any, integers: Any, x: Any, stride: Any, scales: Any) -> Any:
    """tile[row] + integers[row] * scales * x[row * stride], for each row."""

    def emit(b: Any, sums: Any, integers: Any, x: Any, stride: Any, scales: Any) -> Any:
        for row in range(tile.count):
            values = b.fmul(b.sitofp(b.bitcast(b.extract_value(integers, row), INTS), FLOATS), scales)
            factor = _splat(b, b.load(_row(b, x, stride, row)))
            sums = b.insert_value(sums, _fma(b, values, factor, b.extract_value(sums, row)), row)
        return sums

    return _typed(tile, [tile, tile, x, types.int64, *_operands(scales)], emit)


# Threads


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    return _typed(types.int64, [pointer], lambda b, address: b.load_atomic(address, "seq_cst", 8, typ=I64))


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    return _typed(types.int64, [pointer, types.int64], lambda b, at, amount: b.atomic_rmw("add", at, amount, "seq_cst"))


@intrinsic
def compare_and_swap(_: Any, pointer: Any, old: Any, new: Any) -> Any:
    def emit(b: Any, address: Any, old: Any, new: Any) -> Any:
        return b.extract_value(b.cmpxchg(address, old, new, "seq_cst"), 1)

    return _typed(types.boolean, [pointer, types.int64, types.int64], emit)


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this is a spin loop."""
    hint = ("llvm.x86.sse2.pause", ir.VoidType()) if _X86 else ("llvm.aarch64.hint", ir.VoidType(), I32(1))
    return _typed(types.void, [], lambda b: _call(b, *hint))


@intrinsic
def yield_core(_: Any) -> Any:
    return _typed(types.void, [], lambda b: _call(b, "sched_yield", I32))
