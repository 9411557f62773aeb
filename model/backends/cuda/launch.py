"""A kernel call that can be replayed, and the card that it is sized for."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

Tensor: TypeAlias = tl.tensor  # inside a kernel: a pointer, a scalar or a block


@dataclass(frozen=True)
class Card:
    capability: int  # 75 for a T4, 90 for an H100
    shared_bytes: int  # for one program
    num_processors: int

    @staticmethod
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":  # Triton's interpreter runs a few large programs fastest
            return Card(75, 64 << 10, 1)
        card = torch.cuda.get_device_properties(device)
        shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        return Card(10 * card.major + card.minor, shared, card.multi_processor_count)


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        # Whether a multiply and an add are fused can depend on a tile's layout, and that would change bits.
        self.kernel, self.grid, self.arguments = kernel, grid, arguments | {"enable_fp_fusion": False}

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)
