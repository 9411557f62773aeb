"""The table of ops, gathered as Records and then packed for the kernels."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .kernels.step import Entry, Kind
from .simd.pointers import NULL, Pointer
from .simd.records import Record


class Table:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.ops: list[Record] = []

    def __len__(self) -> int:
        return len(self.entries)

    def add(
        self, op: Record, selected: bool, copies: int = 1, expert_start: Pointer = NULL, may_be_private: bool = False
    ) -> None:
        self.entries.append(Entry(Kind[type(op).__name__], selected, copies, expert_start, may_be_private))
        self.ops.append(op)

    def pack(self) -> None:
        """The ops lie end to end, in the order that they are read."""
        self.packed_ops = np.frombuffer(b"".join(as_array([op]).tobytes() for op in self.ops), np.uint8)
        addresses = accumulate((op.dtype.itemsize for op in self.ops), initial=self.packed_ops.ctypes.data)
        for entry, address in zip(self.entries, addresses, strict=False):
            entry.arguments = address
        products = [entry for entry in self.entries if entry.kind == Kind.LinearOp]
        for product, following in zip(products, products[1:] + products[:1], strict=True):
            product.next_product = following.arguments
        self.packed_entries = as_array(self.entries)


def as_array(records: Sequence[Record]) -> np.ndarray:
    """They are all of one class."""
    return np.array([record.as_tuple() for record in records], records[0].dtype if records else np.uint8)
