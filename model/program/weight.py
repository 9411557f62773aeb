"""A matrix of weights that has not been read yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..errors import StartupError


@dataclass(frozen=True, eq=False)
class Weight:
    """It stays on disk until a back end reads it into its own layout."""

    width: int  # outputs
    depth: int  # inputs
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # [width, depth]

    @staticmethod
    def stack(*parts: Weight) -> Weight:
        """One matrix whose outputs are those of all the parts, side by side."""
        first = parts[0]
        if len(parts) == 1:
            return first
        width = sum(part.width for part in parts)
        return replace(first, width=width, read=lambda: torch.cat([part.read() for part in parts]))

    @property
    def size(self) -> int:
        return self.width * self.depth

    def transformed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
        """The same, passed through `change` as it is read. The shape must stay."""
        return replace(self, read=lambda: change(self.read()))

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.read()
        if dtype == torch.float16 and tensor.dtype != dtype:
            least, most = tensor.aminmax()
            if max(-least, most) > torch.finfo(dtype).max:
                raise StartupError("a weight is too large for float16: use --dtype float32")
        return tensor.to(dtype)
