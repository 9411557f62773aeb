"""RoPE's tables, filled only as far as steps have reached. For a long context they would take hundreds of megabytes."""

import torch

from ...arithmetic import round_up
from ...program.rope import Rope
from .memory import allocate
from .simd.pointers import Pointer

POSITIONS_AT_ONCE = 1024


class Rotations:
    def __init__(self, max_context: int) -> None:
        self.num_positions = round_up(max_context, POSITIONS_AT_ONCE)
        self.tables: dict[Rope, torch.Tensor] = {}
        self.num_filled = 0

    def table_of(self, rope: Rope) -> Pointer:
        """All must be asked for before the first step."""
        if rope not in self.tables:
            self.tables[rope] = allocate(self.num_positions * rope.width, torch.float32).view(-1, rope.width)
        return Pointer.to(self.tables[rope])

    def cover(self, position: int) -> None:
        while self.num_filled <= position:
            start = self.num_filled
            self.num_filled += POSITIONS_AT_ONCE
            for rope, table in self.tables.items():
                table[start : self.num_filled] = rope.table(self.num_filled, start)
