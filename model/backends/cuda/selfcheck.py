"""Before serving, prove on this card that the tuned kernels are right and that buckets do not change bits."""

from collections.abc import Callable

import numpy as np
import torch

from ...batch import Batch, Capacity, Result, lone_batch
from ...errors import StartupError
from ...options import BackendOptions, Quantization
from ...program.builder import Program
from ..reference.backend import ReferenceBackend

LENGTH = 150  # spans several strands of keys
SCORED = 16
TOLERANCE = 0.25  # in mean logprob: several times bfloat16's rounding, and far below what a wrong kernel does
Launcher = Callable[..., Callable[[], Result]]


class SelfCheck:
    def __init__(
        self, program: Program, capacity: Capacity, device: torch.device, quantize: Quantization = "none"
    ) -> None:
        """Run the reference now, while the card is still empty."""
        self.capacity, self.length = capacity, min(LENGTH, capacity.max_context)
        self.first_scored = max(self.length - min(SCORED, capacity.max_samples), 0)
        if program.num_encoder_ops:  # the tokens before the scored ones are its input
            self.first_scored = max(self.first_scored, 1) if program.task == "generate" else 0
        self.input_length = (self.first_scored or self.length) * capacity.has_encoder
        self.tokens = np.random.default_rng(0).integers(min(program.vocab_size, 1000), size=self.length + 1)
        options = BackendOptions(quantize=quantize, max_context=self.length, cache_tokens=self.length)
        reference = ReferenceBackend(program, options, device, keep_weights=False)
        self.expected = self._run(reference.launch)
        torch.cuda.empty_cache()

    def _run(self, launch: Launcher) -> np.ndarray:
        for start in range(0, self.first_scored, self.capacity.max_rows):
            launch(self._batch(start, min(start + self.capacity.max_rows, self.first_scored)))()
        return scores(launch(self._batch(self.first_scored, self.length))())

    def compare_with_reference(self, launch: Launcher) -> None:
        error = np.abs(self._run(launch) - self.expected).mean()
        if not error < TOLERANCE:
            raise StartupError(
                f"the tuned kernels differ from the reference on this card (logprobs by {error:.2g}):"
                " use --backend reference"
            )

    def buckets_agree(self, launch: Launcher, buckets: list[int]) -> bool:
        """Recompute the last rows in every bucket. The rows before them must be in the cache."""
        buckets = [rows for rows in buckets if rows >= self.length or self.input_length < self.length]
        found = [
            scores(launch(self._batch(max(self.length - b, self.first_scored), self.length), b)()) for b in buckets
        ]
        return all(np.array_equal(each, found[-1][-len(each) :]) for each in found)

    def _batch(self, start: int, end: int) -> Batch:
        first = end - 1 if self.input_length == self.length else self.first_scored
        batch = lone_batch(self.tokens.tolist(), start, end, first, self.capacity.block_size)
        batch.sampling["num_top"] = 1
        batch.encodes, batch.input_lengths = end <= self.input_length, np.full(end - start, self.input_length, np.int32)
        return batch


def scores(result: Result) -> np.ndarray:
    if result.vectors is not None:
        return result.vectors.copy()
    return np.stack([result.logprobs, result.top_logprobs[:, 0]], axis=1)
