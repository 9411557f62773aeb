"""A matrix of weights that has not been read yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..errors import StartupError
from .quantized import Quantized, QuantizedPart

ROWS_AT_ONCE = 256  # bounds the copies that dequantizing makes


@dataclass(frozen=True, eq=False)
class Weight:
    """It stays on disk until a back end reads it into its own layout."""

    width: int  # outputs
    depth: int  # inputs
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # [width, depth]
    parts: tuple[QuantizedPart, ...] = ()  # if all of it is stored quantized. `read` then gives the same in float32
    input_order: torch.Tensor | None = None  # int32: the input that each code of a part's row is for, if not its own

    @staticmethod
    def quantized(
        part: QuantizedPart, depth: int, dtype: torch.dtype, input_order: torch.Tensor | None = None
    ) -> Weight:
        """`dtype` is the one that the model was trained in, as far as that is known."""

        places = None if input_order is None else input_order.argsort()

        def rows(start: int, end: int) -> torch.Tensor:
            values = part.read(start, end).dequantize()
            return values if places is None else values.index_select(1, places)

        return Weight(part.width, depth, dtype, lambda: read_by_rows(rows, part.width, depth), (part,), input_order)

    @staticmethod
    def stack(*weights: Weight) -> Weight:
        """One matrix whose outputs are those of all of them, side by side."""
        first = weights[0]
        if len(weights) == 1:
            return first
        width = sum(weight.width for weight in weights)
        stacked = Weight(width, first.depth, first.dtype, lambda: torch.cat([weight.read() for weight in weights]))
        if not all(weight.parts and weight._has_order_of(first) for weight in weights):
            return stacked
        parts = tuple(part for weight in weights for part in weight.parts)
        return replace(stacked, parts=parts, input_order=first.input_order)

    def _has_order_of(self, other: Weight) -> bool:
        if self.input_order is None or other.input_order is None:
            return self.input_order is other.input_order
        return torch.equal(self.input_order, other.input_order)

    @property
    def size(self) -> int:
        return self.width * self.depth

    def transformed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
        """The same, passed through `change` as it is read. The shape must stay, and it is no longer quantized."""
        return replace(self, read=lambda: change(self.read()), parts=(), input_order=None)

    def outputs(self, indices: list[int]) -> Weight:
        """Some of its outputs, in any order. If it is quantized in one format, so are they, and only they are read."""
        if len(self.parts) != 1:
            return Weight(len(indices), self.depth, self.dtype, lambda: self.read()[indices])
        [part] = self.parts

        def read(start: int, end: int) -> Quantized:
            return Quantized.join([part.read(run.start, run.stop) for run in runs_in(indices[start:end])])

        picked = QuantizedPart(part.format, len(indices), read)
        return Weight.quantized(picked, self.depth, self.dtype, self.input_order)

    def in_plain_order(self) -> Weight:
        """For an op that cannot reorder its inputs. If they would need it, this is no longer quantized."""
        return self if self.input_order is None else self.transformed(lambda matrix: matrix)

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.read()
        if dtype == torch.float16 and tensor.dtype != dtype:
            least, most = tensor.aminmax()
            if max(-least, most) > torch.finfo(dtype).max:
                raise StartupError("a weight is too large for float16: use --dtype float32")
        return tensor.to(dtype)


def runs_in(indices: list[int]) -> list[range]:
    """Of numbers that count up by one."""
    runs: list[range] = []
    for index in indices:
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return runs


def read_by_rows(rows: Callable[[int, int], torch.Tensor], width: int, depth: int) -> torch.Tensor:
    """A float32 matrix, from a function that gives its rows from a start to an end."""
    weight = torch.empty(width, depth)
    for start in range(0, width, ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, width)
        weight[start:end] = rows(start, end)
    return weight
