"""Put weights on the card: plain, or in the rows of words that coding.py describes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...arithmetic import ceil_div
from ...program import int8
from ...program.quantized import Format, Quantized
from ...program.weight import Weight
from .coding import INT8, RUN, Coding, own_coding

WEIGHTS_AT_ONCE = 1 << 22  # bounds the copies
INT8_FORMAT = Format(bits=INT8.bits, group=INT8.group, span=INT8.group, zero=INT8.zero)


class CardWeight(NamedTuple):
    values: torch.Tensor  # [column, depth], or [column, word] if it has a coding
    coding: Coding | None
    is_own_coding: bool  # or else it is read as floats, which any coding then rounds

    @staticmethod
    def allocate(
        stack: list[Weight], coding: Coding | None, dtype: torch.dtype, device: torch.device
    ) -> list["CardWeight"]:
        """Weights of one shape, end to end."""
        depth = stack[0].depth
        shape = len(stack), stack[0].width, coding.layout(depth).size if coding else depth
        memory = torch.empty(shape, dtype=torch.int32 if coding else dtype, device=device)
        is_own_coding = coding is not None and coding == own_coding(stack)
        return [CardWeight(values, coding, is_own_coding) for values in memory]

    def load(self, weight: Weight) -> None:
        if self.coding is None:
            self.values.copy_(weight.read_as(self.values.dtype))
            return
        end = 0
        for rows in self._read_quantized(weight):
            start = end
            end += len(rows.codes)
            self.values[start:end] = pack(rows, self.coding)

    def _read_quantized(self, weight: Weight) -> Iterator[Quantized]:
        device = self.values.device
        rows_at_once = ceil_div(WEIGHTS_AT_ONCE, weight.depth)
        if not self.is_own_coding:
            for rows in weight.read().split(rows_at_once):
                codes, scales = int8.quantize(rows.to(device))
                yield Quantized(INT8_FORMAT, codes.flatten(1).view(torch.uint8) ^ INT8.zero, scales)
            return
        for part in weight.parts:
            for start in range(0, part.width, rows_at_once):
                yield part.read(start, min(start + rows_at_once, part.width)).to(device)


def pack(rows: Quantized, coding: Coding) -> torch.Tensor:
    """[row, word]"""
    codes = rows.codes if coding.table else rows.levels() + (coding.zero - rows.format.zero)
    codes = F.pad(codes, (0, -codes.shape[1] % RUN)).short()
    fields = [pack_scales(rows, coding)]
    if coding.high_bits:
        fields.append(pack_plane(codes >> coding.low_bits, coding.high_bits))
    fields.append(pack_plane(codes % 2**coding.low_bits, coding.low_bits))
    return torch.cat(fields, dim=1).view(torch.int32)


def pack_plane(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """int16 [row, half]"""
    by_place = codes.unflatten(1, (-1, 16 // bits, 8))  # [row, unit, place in a half, half]
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)
    return (by_place << shifts[:, None]).sum(2, dtype=torch.int16).flatten(1)


def pack_scales(rows: Quantized, coding: Coding) -> torch.Tensor:
    """int16 [row, half]. Scales of two levels are multiplied out."""
    depth = rows.codes.shape[1]
    numbers = [rows.group_scales(), rows.group_offsets()] if coding.has_offsets else [rows.group_scales()]
    own_groups = torch.arange(0, depth, coding.group, device=rows.codes.device) // rows.format.group
    floats = torch.stack(numbers, dim=2)[:, own_groups].flatten(1)
    halves = floats.to(torch.bfloat16 if coding.has_bfloat16_scales else torch.float16).view(torch.int16)
    return F.pad(halves, (0, 2 * coding.layout(depth).high_start - halves.shape[1]))
