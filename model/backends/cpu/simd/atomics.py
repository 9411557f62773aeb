"""What threads need to share counters, which are int64s."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .codegen import I32, I64, Definition, call, define
from .target import IS_X86

ARM_YIELD = 1  # the number of that hint


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Definition:
    return define(types.int64, [pointer], lambda b, address: b.load_atomic(address, "seq_cst", 8, typ=I64))


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Definition:
    def emit(b: Any, address: Any, amount: Any) -> Any:
        return b.atomic_rmw("add", address, amount, "seq_cst")

    return define(types.int64, [pointer, types.int64], emit)


@intrinsic
def compare_and_swap(_: Any, pointer: Any, old: Any, new: Any) -> Definition:
    """Whether it swapped."""

    def emit(b: Any, address: Any, old: Any, new: Any) -> Any:
        return b.extract_value(b.cmpxchg(address, old, new, "seq_cst"), 1)

    return define(types.boolean, [pointer, types.int64, types.int64], emit)


@intrinsic
def pause(_: Any) -> Definition:
    """Tell the core that this is a spin loop."""
    if IS_X86:
        return define(types.void, [], lambda b: call(b, "llvm.x86.sse2.pause", ir.VoidType()))
    return define(types.void, [], lambda b: call(b, "llvm.aarch64.hint", ir.VoidType(), I32(ARM_YIELD)))


@intrinsic
def yield_core(_: Any) -> Definition:
    return define(types.void, [], lambda b: call(b, "sched_yield", I32))
