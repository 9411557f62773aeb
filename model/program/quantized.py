"""The one form of quantized weights. Each kind of file is read into it, with its values exactly as they are.

    weight = scale * multiplier * (level - zero) + offset * offset_multiplier

A level is the weight's code, or what a table gives for it. Along the depth, each `group` of weights shares its
multipliers, which are small integers, and each `span` shares its scale and offset, which are floats.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic import ceil_div


@dataclass(frozen=True)
class Format:
    bits: int  # of a code
    group: int
    span: int  # a multiple of the group
    scale_dtype: torch.dtype = torch.float16  # of the offsets too
    zero: int = 0
    table: tuple[int, ...] | None = None  # a level from 0 to 255 for each 4-bit code
    has_multipliers: bool = False
    has_offsets: bool = False
    has_offset_multipliers: bool = False

    @property
    def bytes_per_weight(self) -> float:
        floats = (1 + self.has_offsets) * self.scale_dtype.itemsize / self.span
        return self.bits / 8 + floats + (self.has_multipliers + self.has_offset_multipliers) / self.group


class Quantized(NamedTuple):
    """Some rows of a matrix. The last group and span of each may be short. What the format lacks is None."""

    format: Format
    codes: Tensor  # uint8 [row, depth]
    scales: Tensor  # [row, span]
    multipliers: Tensor | None = None  # int8 [row, group]
    offsets: Tensor | None = None  # [row, span]
    offset_multipliers: Tensor | None = None  # int8 [row, group]

    def to(self, device: torch.device) -> Quantized:
        optional = self.multipliers, self.offsets, self.offset_multipliers
        moved = [None if tensor is None else tensor.to(device) for tensor in optional]
        return Quantized(self.format, self.codes.to(device), self.scales.to(device), *moved)

    @staticmethod
    def join(pieces: list[Quantized]) -> Quantized:
        """Their rows, one piece after another."""
        fields = zip(*(piece[1:] for piece in pieces), strict=True)
        tensors: list[Any] = [None if field[0] is None else torch.cat(field) for field in fields]
        return Quantized(pieces[0].format, *tensors)

    def levels(self) -> Tensor:
        """uint8 [row, depth]"""
        table = self.format.table
        return self.codes if table is None else self.codes.new_tensor(table)[self.codes.int()]

    def group_scales(self) -> Tensor:
        """[row, group]: each scale times its multiplier."""
        return self._by_group(self.scales, self.multipliers)

    def group_offsets(self) -> Tensor:
        """[row, group]: each offset times its multiplier."""
        offsets = torch.zeros_like(self.scales) if self.offsets is None else self.offsets
        return self._by_group(offsets, self.offset_multipliers)

    def dequantize(self) -> Tensor:
        """In float32."""
        form = self.format
        depth = self.codes.shape[1]
        groups = F.pad(self.levels().float() - form.zero, (0, -depth % form.group)).unflatten(1, (-1, form.group))
        groups *= self.group_scales()[..., None]
        if self.offsets is not None:
            groups += self.group_offsets()[..., None]
        return groups.flatten(1)[:, :depth]

    def _by_group(self, floats: Tensor, multipliers: Tensor | None) -> Tensor:
        num_groups = ceil_div(self.codes.shape[1], self.format.group)
        repeated = floats.float().repeat_interleave(self.format.span // self.format.group, dim=1)[:, :num_groups]
        return repeated if multipliers is None else repeated * multipliers


class QuantizedPart(NamedTuple):
    """Neighbouring outputs of a weight, in one format, that have not been read yet."""

    format: Format
    width: int
    read: Callable[[int, int], Quantized]  # its rows from a start to an end; a few at a time stay in the CPU's cache
