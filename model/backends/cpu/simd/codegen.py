"""What the intrinsics are made with. Throughout this package, `b` is llvmlite's IRBuilder."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from .target import LANES

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)

Definition = tuple[Any, Callable[..., Any]]  # what numba wants of an intrinsic: its signature, and what emits its code


def define(result: Any, arguments: list[Any], emit: Callable[..., Any]) -> Definition:
    """An intrinsic whose code is `emit(b, *values)`. An argument declared as float32 comes in every lane."""

    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> Any:
        pairs = zip(values, arguments, strict=True)
        value = emit(b, *(broadcast(b, value) if kind == types.float32 else value for value, kind in pairs))
        return context.get_dummy_value() if result == types.void else value

    return result(*arguments), generate


def define_operator(operator: Any, definition_for: Callable[..., Definition], *classes: type) -> None:
    """Give an operator a meaning for arguments whose numba types are of these classes."""

    class Template(AbstractTemplate):
        key = operator

        def generic(self, kinds: list[Any], keywords: Any) -> Any:
            if not all(map(isinstance, kinds, classes)):
                return None
            signature, _ = definition_for(*kinds)
            return signature

    def lower(context: Any, b: Any, signature: Any, values: list[Any]) -> Any:
        _, generate = definition_for(*signature.args)
        return generate(context, b, signature, values)

    infer_global(operator)(Template)
    lower_builtin(operator, *classes)(lower)


def broadcast(b: Any, scalar: Any) -> Any:
    first_lane = b.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return b.shuffle_vector(first_lane, first_lane, INTS(None))


def shuffle(b: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Pick lanes from two vectors, which are numbered end to end."""
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def call(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def multiply_add(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)
