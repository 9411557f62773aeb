"""Structs that Python fills in and kernels read. A Record's annotations are the one declaration of its layout."""

from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform, get_args, get_type_hints

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from .codegen import I64
from .pointers import Pointer, PointerType

SCALARS: dict[type, np.dtype] = {int: np.dtype("i8"), bool: np.dtype("i8"), float: np.dtype("f4")}


class RecordType(types.Type):
    """In a kernel, a record is its address."""

    def __init__(self, name: str, fields: dict[str, tuple[types.Type, int]]) -> None:
        self.fields = fields  # each one's type and offset
        super().__init__(name)


@dataclass_transform()
class Record:
    """A subclass is a dataclass. Its fields are ints, bools, floats, pointers such as `Floats`, or other Records."""

    dtype: ClassVar[np.dtype]
    numba_type: ClassVar[RecordType]

    def __init_subclass__(cls) -> None:
        dataclass(cls)
        hints = get_type_hints(cls, include_extras=True)
        layouts = {name: _layout_of(hints[name]) for name in cls.__annotations__}
        cls.dtype = np.dtype([(name, dtype) for name, (dtype, _) in layouts.items()], align=True)
        offsets = {name: offset for name, (_, offset, *_) in (cls.dtype.fields or {}).items()}
        cls.numba_type = RecordType(cls.__name__, {name: (kind, offsets[name]) for name, (_, kind) in layouts.items()})

    def as_tuple(self) -> tuple[Any, ...]:
        """As numpy takes an element of `dtype`. The Record must be kept, for it keeps alive what it points to."""
        return tuple([_as_stored(value) for value in vars(self).values()])


def _layout_of(hint: Any) -> tuple[np.dtype, types.Type]:
    """How a field is stored, and what a kernel sees there."""
    if hint in SCALARS:
        return SCALARS[hint], from_dtype(SCALARS[hint])
    if get_args(hint):
        _, element = get_args(hint)
        return np.dtype("i8"), PointerType(element)
    return hint.dtype, hint.numba_type


def _as_stored(value: Any) -> Any:
    if isinstance(value, Pointer):
        return value.address
    return value.as_tuple() if isinstance(value, Record) else value


def reader_of(record: type[Record] | np.dtype) -> Any:
    """Make `read(address, index)`, with which a kernel finds a record in an array of them."""
    if isinstance(record, np.dtype):
        kind, size = from_dtype(record), record.itemsize
    else:
        kind, size = record.numba_type, record.dtype.itemsize

    def generate(context: Any, b: Any, signature: Any, values: list[Any]) -> Any:
        address, index = values
        return b.inttoptr(b.add(address, b.mul(index, I64(size))), context.get_value_type(kind))

    signature = kind(types.int64, types.int64)
    return intrinsic(lambda _, address, index: (signature, generate))


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RecordType) -> None:
        super().__init__(manager, kind, cgutils.voidptr_t)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type | None:
        return record.fields[name][0] if name in record.fields else None


@lower_getattr_generic(RecordType)
def _read_field(context: Any, b: Any, record: RecordType, start: Any, name: str) -> Any:
    kind, offset = record.fields[name]
    address = b.gep(start, [I64(offset)], inbounds=True)
    if isinstance(kind, RecordType):
        return address
    return b.load(b.bitcast(address, context.get_value_type(kind).as_pointer()))
