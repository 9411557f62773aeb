"""A kernel call that can be replayed, and the card that it is sized for."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

AMPERE = 80  # the first capability with bfloat16 and asynchronous copies
HOPPER = 90  # it multiplies asynchronously, and from shared memory


@dataclass(frozen=True)
class Card:
    capability: int  # 75 for a T4, 90 for an H100
    shared_bytes: int  # for one program
    num_processors: int

    @staticmethod
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":
            return INTERPRETER
        properties = torch.cuda.get_device_properties(device)
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        return Card(10 * properties.major + properties.minor, shared_bytes, properties.multi_processor_count)


# Like a T4, Triton's interpreter has no bfloat16. It runs a few large programs fastest.
INTERPRETER = Card(capability=75, shared_bytes=227 << 10, num_processors=1)


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.kernel = kernel
        self.grid = grid
        # Whether a multiply and an add are fused can depend on a tile's layout, and that would change bits.
        self.arguments = arguments | {"enable_fp_fusion": False}

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)
