"""A matrix of weights that has not been read yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..errors import StartupError
from .quantized import QuantizedPart

ROWS_AT_ONCE = 256  # bounds the copies that dequantizing makes


@dataclass(frozen=True, eq=False)
class Weight:
    """It stays on disk until a back end reads it into its own layout."""

    width: int  # outputs
    depth: int  # inputs
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # [width, depth]
    parts: tuple[QuantizedPart, ...] = ()  # if all of it is stored quantized. `read` then gives the same in float32

    @staticmethod
    def quantized(part: QuantizedPart, depth: int, dtype: torch.dtype) -> Weight:
        """`dtype` is the one that the model was trained in, as far as that is known."""

        def read() -> torch.Tensor:
            return read_by_rows(lambda start, end: part.read(start, end).dequantize(), part.width, depth)

        return Weight(part.width, depth, dtype, read, (part,))

    @staticmethod
    def stack(*weights: Weight) -> Weight:
        """One matrix whose outputs are those of all of them, side by side."""
        first = weights[0]
        if len(weights) == 1:
            return first
        width = sum(weight.width for weight in weights)
        is_quantized = all(weight.parts for weight in weights)
        parts = tuple(part for weight in weights for part in weight.parts) if is_quantized else ()
        return replace(first, width=width, read=lambda: torch.cat([weight.read() for weight in weights]), parts=parts)

    @property
    def size(self) -> int:
        return self.width * self.depth

    def transformed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
        """The same, passed through `change` as it is read. The shape must stay, and it is no longer quantized."""
        return replace(self, read=lambda: change(self.read()), parts=())

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.read()
        if dtype == torch.float16 and tensor.dtype != dtype:
            least, most = tensor.aminmax()
            if max(-least, most) > torch.finfo(dtype).max:
                raise StartupError("a weight is too large for float16: use --dtype float32")
        return tensor.to(dtype)


def read_by_rows(rows: Callable[[int, int], torch.Tensor], width: int, depth: int) -> torch.Tensor:
    """A float32 matrix, from a function that gives its rows from a start to an end."""
    weight = torch.empty(width, depth)
    for start in range(0, width, ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, width)
        weight[start:end] = rows(start, end)
    return weight
