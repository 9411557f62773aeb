"""Before serving, prove on this card that the tuned kernels are right and that buckets do not change bits."""

from collections.abc import Callable

import numpy as np
import torch

from redpoll.model.backends.reference import ReferenceBackend
from redpoll.model.batch import SAMPLING, Batch, Capacity, Result
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions, Quantization
from redpoll.model.program import Program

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
        self.tokens = np.random.default_rng(0).integers(min(program.vocab_size, 1000), size=self.length + 1)
        options = BackendOptions(quantize=quantize, max_context=self.length, cache_tokens=self.length)
        reference = ReferenceBackend(program, options, device, keep_weights=False)
        self.expected = scores(reference.launch(self._batch(0, self.length))())
        torch.cuda.empty_cache()

    def compare_with_reference(self, launch: Launcher) -> None:
        for start in range(0, self.first_scored, self.capacity.max_rows):
            launch(self._batch(start, min(start + self.capacity.max_rows, self.first_scored)))()
        error = np.abs(scores(launch(self._batch(self.first_scored, self.length))()) - self.expected).mean()
        if not error < TOLERANCE:
            raise StartupError(
                f"the tuned kernels differ from the reference on this card (logprobs by {error:.2g}):"
                " use --backend reference"
            )

    def buckets_agree(self, launch: Launcher, buckets: list[int]) -> bool:
        """Recompute the last rows in every bucket. The rows before them must be in the cache."""
        found = [
            scores(launch(self._batch(max(self.length - b, self.first_scored), self.length), b)()) for b in buckets
        ]
        return all(np.array_equal(each, found[-1][-len(each) :]) for each in found)

    def _batch(self, start: int, end: int) -> Batch:
        sampled = np.arange(max(start, self.first_scored), end, dtype=np.int32)
        sampling = np.zeros(len(sampled), SAMPLING)
        sampling["num_top"] = 1
        return Batch(
            tokens=self.tokens[start:end].astype(np.int32),
            positions=np.arange(start, end, dtype=np.int32),
            tables=np.zeros(end - start, np.int32),
            blocks=np.arange(-(-self.length // self.capacity.block_size), dtype=np.int32),
            starts=np.array([0, end - start], np.int32),
            copies=[],
            sample_rows=sampled - start,
            sampling=sampling,
            targets=self.tokens[sampled + 1].astype(np.int32),
            biases={},
            masks={},
        )


def scores(result: Result) -> np.ndarray:
    return np.stack([result.logprobs, result.top_logprobs[:, 0]], axis=1)
