"""Rotary position embeddings: pairs of a head's channels turn through an angle that grows with the position."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Rope:
    """The first `width` channels of a head are rotated, and the rest are left as they are."""

    frequencies: torch.Tensor  # [pair]: radians for each position
    magnitude: float = 1.0  # multiplies the rotated channels
    interleaved: bool = False  # whether a pair is two neighbours, and not one channel from each half of the width

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, end: int, start: int = 0) -> torch.Tensor:
        """[position, width]: each pair's cosine, then each pair's sine."""
        angles = torch.arange(start, end, dtype=torch.float32).outer(self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)

    def pairs(self) -> tuple[slice, slice]:
        """The channels that come first in their pairs, and those that come second."""
        if self.interleaved:
            return slice(0, self.width, 2), slice(1, self.width, 2)
        return slice(0, self.width // 2), slice(self.width // 2, self.width)
