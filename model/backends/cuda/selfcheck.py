"""Before serving, prove on this card that the tuned kernels are right and that buckets do not change bits."""

from collections.abc import Callable

import numpy as np
import torch

from ...batch import Batch, Capacity, Result, lone_batch
from ...errors import StartupError
from ...options import BackendOptions, Quantization
from ...program.program import Program
from ..reference.backend import ReferenceBackend

LENGTH = 150  # spans several splits of the keys
NUM_SCORED = 16
TOLERANCE = 0.25  # in mean logprob: several times bfloat16's rounding, and far below what a wrong kernel does
Launcher = Callable[..., Callable[[], Result]]


class SelfCheck:
    """It runs one sequence of random tokens, and compares the results for the last few."""

    def __init__(
        self, program: Program, capacity: Capacity, device: torch.device, quantize: Quantization = "none"
    ) -> None:
        """Run the reference now, while the card is still empty."""
        self.capacity = capacity
        self.length = min(LENGTH, capacity.max_context)
        self.has_decoder = bool(program.decoder)
        self.first_scored = max(self.length - min(NUM_SCORED, capacity.max_samples), 0)
        self.input_length = 0  # of an encoder's
        if not self.has_decoder:
            self.first_scored = 0
            self.input_length = self.length
        elif program.encoder:
            self.first_scored = max(self.first_scored, 1)
            self.input_length = self.first_scored

        self.tokens = np.random.default_rng(0).integers(min(program.vocab_size, 1000), size=self.length + 1).tolist()
        options = BackendOptions(quantize=quantize, max_context=self.length, cache_tokens=self.length)
        reference = ReferenceBackend(program, options, device, keep_weights=False)
        self.expected = self._run(reference.launch)
        torch.cuda.empty_cache()

    def compare_with_reference(self, launch: Launcher) -> None:
        error = np.abs(self._run(launch) - self.expected).mean()
        if not error < TOLERANCE:  # nor is NaN
            raise StartupError(
                f"the tuned kernels differ from the reference on this card (logprobs by {error:.2g}):"
                " use --backend reference"
            )

    def buckets_agree(self, launch: Launcher, buckets: list[int]) -> bool:
        """Recompute the last rows in every bucket. The rows before them must be in the cache."""
        found = []
        for bucket in buckets:
            if self.has_decoder or bucket >= self.length:  # an encoder's input is never cut up
                batch = self._batch(max(self.length - bucket, self.first_scored), self.length)
                found.append(scores(launch(batch, bucket)()))
        return all(np.array_equal(each, found[-1][-len(each) :]) for each in found)

    def _run(self, launch: Launcher) -> np.ndarray:
        for start in range(0, self.first_scored, self.capacity.max_rows):
            end = min(start + self.capacity.max_rows, self.first_scored)
            launch(self._batch(start, end))()
        return scores(launch(self._batch(self.first_scored, self.length))())

    def _batch(self, start: int, end: int) -> Batch:
        first_sampled = self.first_scored if self.has_decoder else end - 1
        batch = lone_batch(self.tokens, start, end, first_sampled, self.capacity.block_size)
        batch.sampling["num_top"] = 1
        batch.encodes = end <= self.input_length
        batch.input_lengths = np.full(end - start, self.input_length, np.int32)
        return batch


def scores(result: Result) -> np.ndarray:
    if result.vectors is not None:
        return result.vectors.copy()
    return np.stack([result.logprobs, result.top_logprobs[:, 0]], axis=1)
