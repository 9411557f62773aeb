"""The most that a device could do: it must read the weights and the cache, and multiply."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ....model.program.ops import Attend, Linear
from ....model.program.program import Program

BYTES_PER_VALUE = 2  # of a weight, a key or a value
TRIALS = 5


class Ceilings(NamedTuple):
    bandwidth: float  # bytes a second
    arithmetic: float  # floating-point operations a second

    @staticmethod
    def measure(device: torch.device) -> "Ceilings":
        """With an array far larger than any cache, and with torch's own product of large squares."""
        on_card = device.type == "cuda"
        data = torch.ones(2**30 if on_card else 2**28, device=device)
        bandwidth = data.nbytes / least_seconds(lambda: data.sum().item())
        side = 16384 if on_card else 2048
        square = torch.randn(side, side, dtype=torch.float16 if on_card else torch.float32, device=device)
        arithmetic = 2 * side**3 / least_seconds(lambda: (square @ square.T)[0, 0].item())
        return Ceilings(bandwidth, arithmetic)

    def decoding_rate(self, program: Program, batch_size: int, context: float) -> float:
        """Tokens a second."""
        step_bytes = BYTES_PER_VALUE * (count_weights(program) + batch_size * context * program.cache_width)
        step_operations = batch_size * (2 * count_weights(program) + context * operations_per_key(program))
        return batch_size / max(step_bytes / self.bandwidth, step_operations / self.arithmetic)

    def prompt_rate(self, program: Program, batch_size: int, length: int) -> float:
        """Tokens a second."""
        for_every_row = sum(op.weight.size for op in program.ops if isinstance(op, Linear) and not op.out.selected)
        operations_per_token = 2 * for_every_row + length / 2 * operations_per_key(program)
        num_tokens = batch_size * length
        reading_seconds = BYTES_PER_VALUE * count_weights(program) / self.bandwidth
        return num_tokens / max(reading_seconds, num_tokens * operations_per_token / self.arithmetic)


def least_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def count_weights(program: Program) -> int:
    return sum(op.weight.size for op in program.ops if isinstance(op, Linear))


def operations_per_key(program: Program) -> int:
    """A multiply and an add in each channel, for the score and again for the value."""
    return sum(4 * op.spec.query_width for op in program.ops if isinstance(op, Attend))
