"""Typed addresses, which kernels index and add to as in C, with no bounds check."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, overload, register_model, unbox

from .codegen import F32, I8, I16, I32, I64, Definition, call, define, define_operator

ELEMENTS = {"float32": F32, "float16": ir.HalfType(), "int8": I8, "int16": I16, "int32": I32, "int64": I64}
WITH_CODES = "uint8"  # what the packed weights are said to be if some of them are codes; they are read as int8
ELEMENTS[WITH_CODES] = I8


class Pointer:
    """A null one is false."""

    def __init__(self, address: int, element: str = "int8", owner: object = None) -> None:
        self.address = address
        self.element = element
        self.owner = owner  # a helper thread may still use the memory when all else has let go of it

    @staticmethod
    def to(array: torch.Tensor | np.ndarray | None) -> Pointer:
        if array is None:
            return NULL
        if isinstance(array, np.ndarray):
            return Pointer(array.ctypes.data, array.dtype.type.__name__, array)
        return Pointer(array.data_ptr(), str(array.dtype).removeprefix("torch."), array)

    def __add__(self, count: int) -> Pointer:
        return Pointer(self.address + count * np.dtype(self.element).itemsize, self.element, self.owner)

    def __bool__(self) -> bool:
        return self.address != 0

    @property
    def _numba_type_(self) -> PointerType:
        return PointerType(self.element)

    # Only in kernels. Floats are read as float32, and integers as int64.
    __getitem__: ClassVar[Callable[[Pointer, int], Any]]
    __setitem__: ClassVar[Callable[[Pointer, int, Any], None]]


NULL = Pointer(0)

# For annotations. In a Record, they decide what a kernel finds there.
Floats = Annotated[Pointer, "float32"]
Ints = Annotated[Pointer, "int32"]
Longs = Annotated[Pointer, "int64"]
Bytes = Annotated[Pointer, "int8"]


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer[{element}]")

    @property
    def is_float(self) -> bool:
        return "float" in self.element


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


def _cast_to(element: str) -> Any:
    """Make a function that takes another pointer, or an address."""
    target = ELEMENTS[element].as_pointer()

    @intrinsic
    def cast(_: Any, address: Any) -> Definition:
        if isinstance(address, PointerType):
            return define(PointerType(element), [address], lambda b, pointer: b.bitcast(pointer, target))
        return define(PointerType(element), [types.int64], lambda b, number: b.inttoptr(number, target))

    return cast


as_floats = _cast_to("float32")
as_halves = _cast_to("float16")
as_bytes = _cast_to("int8")
as_shorts = _cast_to("int16")
as_ints = _cast_to("int32")
as_longs = _cast_to("int64")


def _advance(pointer: PointerType, count: Any) -> Definition:
    return define(pointer, [pointer, types.int64], lambda b, start, count: b.gep(start, [count], inbounds=True))


def _is_not_null(pointer: PointerType) -> Definition:
    return define(types.boolean, [pointer], cgutils.is_not_null)


def _read(pointer: PointerType, index: Any) -> Definition:
    def emit(b: Any, start: Any, index: Any) -> Any:
        value = b.load(b.gep(start, [index], inbounds=True))
        return b.fpext(value, F32) if pointer.is_float else b.sext(value, I64)

    return define(types.float32 if pointer.is_float else types.int64, [pointer, types.int64], emit)


def _write(pointer: PointerType, index: Any, value: Any) -> Definition:
    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> None:
        start, index, value = values
        narrow = b.fptrunc if pointer.is_float else b.trunc
        b.store(narrow(value, ELEMENTS[pointer.element]), b.gep(start, [index], inbounds=True))

    return types.void(pointer, types.int64, types.float32 if pointer.is_float else types.int64), generate


define_operator(operator.add, _advance, PointerType, types.Integer)
define_operator(operator.iadd, _advance, PointerType, types.Integer)
define_operator(bool, _is_not_null, PointerType)
define_operator(operator.getitem, _read, PointerType, types.Integer)
define_operator(operator.setitem, _write, PointerType, types.Integer, types.Number)


def _prefetcher(to_write: bool, cache_level: int) -> Any:
    def emit(b: Any, address: Any) -> None:
        address = b.bitcast(address, cgutils.voidptr_t)
        locality = I32(4 - cache_level)
        is_data = I32(1)
        call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(int(to_write)), locality, is_data)

    return intrinsic(lambda _, pointer: define(types.void, [pointer], emit))


# Start bringing a line into the cache. Any address is safe.
prefetch = _prefetcher(to_write=False, cache_level=2)
prefetch_near = _prefetcher(to_write=False, cache_level=1)
prefetch_to_write = _prefetcher(to_write=True, cache_level=1)


def by_precision(in_floats: Any, in_integers: Any) -> Any:
    """Join two kernels that take the same arguments. What the first points to decides which one is compiled."""
    return _by_pointer(lambda pointer: in_floats if pointer.is_float else in_integers)


def only_with_codes(kernel: Any) -> Any:
    """It is compiled only if its first argument points to WITH_CODES, which spares other models the wait."""
    nothing = numba.njit(lambda *arguments: None)
    return _by_pointer(lambda pointer: kernel if pointer.element == WITH_CODES else nothing)


def _by_pointer(kernel_for: Callable[[PointerType], Any]) -> Any:
    def function(pointer: Pointer, *arguments: Any) -> None:
        raise NotImplementedError

    def choose(pointer, *arguments):  # type: ignore[no-untyped-def]  # numba wants the lambda's very signature
        chosen = kernel_for(pointer)
        return lambda pointer, *arguments: chosen(pointer, *arguments)

    overload(function, jit_options={"_nrt": False, "forceinline": True})(choose)
    return function
