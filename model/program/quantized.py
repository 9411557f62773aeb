"""The one form of quantized weights. Each kind of file is read into it, with its values exactly as they are.

    weight = scale * multiplier * (level - zero) + offset * offset_multiplier

A level is the weight's code, or what a table gives for it. Along the depth, each `group` of weights shares its
multipliers, which are small integers, and each `span` shares its scale and offset, which are floats.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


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


class Quantized(NamedTuple):
    """Some rows of a matrix. The last group and span of each may be short. What the format lacks is None."""

    format: Format
    codes: Tensor  # uint8 [row, depth]
    scales: Tensor  # [row, span]
    multipliers: Tensor | None = None  # int8 [row, group]
    offsets: Tensor | None = None  # [row, span]
    offset_multipliers: Tensor | None = None  # int8 [row, group]

    def dequantize(self) -> Tensor:
        """In float32."""
        form = self.format
        depth = self.codes.shape[1]
        levels = self.codes if form.table is None else torch.tensor(form.table)[self.codes.long()]

        def for_each_weight(floats: Tensor, multipliers: Tensor | None) -> Tensor:
            by_group = floats.float().repeat_interleave(form.span // form.group, dim=1)
            if multipliers is not None:
                by_group = by_group[:, : multipliers.shape[1]] * multipliers
            return by_group.repeat_interleave(form.group, dim=1)[:, :depth]

        weights = (levels.float() - form.zero) * for_each_weight(self.scales, self.multipliers)
        if self.offsets is not None:
            weights += for_each_weight(self.offsets, self.offset_multipliers)
        return weights


class QuantizedPart(NamedTuple):
    """Neighbouring outputs of a weight, in one format, that have not been read yet."""

    format: Format
    width: int
    read: Callable[[int, int], Quantized]  # its rows from a start to an end; a few at a time stay in the CPU's cache
