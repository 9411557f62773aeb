"""The steps that the start-up check runs: spans of one sequence of random tokens, sampled in every way."""

from typing import NamedTuple

import numpy as np

from ...arithmetic import ceil_div
from ...batch import NO_STATE, SAMPLING, Batch, Bias, StateSlots

NUM_TOP = 3
COMMON_TOKENS = 1000  # in most vocabularies these are well trained, and few enough to repeat

# A position is sampled in the way that its remainder picks.
WAYS: list[dict[str, float]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 1.5, "top_k": 40},
    {"temperature": 1.5, "top_p": 0.8, "min_p": 0.001},
    {"temperature": 1, "repetition_penalty": 1.5, "frequency_penalty": -2, "presence_penalty": -1},
    {"temperature": 1},
    {"temperature": 1},
]
BIASED = 5
MASKED = 6

# Recurrent layers go on from the saved state, unless a step is told to use the running one.
SAVED_SLOT = 0
RUNNING_SLOT = 1


class Span(NamedTuple):
    """Each is a sequence of its own to the kernels. All share the first blocks, and write the same keys there."""

    start: int
    end: int


class Probe:
    def __init__(self, length: int, vocab_size: int, block_size: int) -> None:
        generator = np.random.default_rng(0)
        num_common = min(vocab_size, COMMON_TOKENS)
        self.tokens = generator.integers(num_common, size=length, dtype=np.int32)
        self.blocks = np.arange(ceil_div(length, block_size), dtype=np.int32)
        biased = generator.permutation(num_common)[:50].astype(np.int32)
        self.bias = Bias(biased, generator.uniform(10, 12, len(biased)).astype(np.float32))
        self.mask = generator.integers(2**31, size=ceil_div(vocab_size, 32), dtype=np.int32)
        self.ways = np.zeros(len(WAYS), SAMPLING)
        for index, way in enumerate(WAYS):
            for name, value in ({"top_p": 1, "repetition_penalty": 1, "num_top": NUM_TOP, "seed_low": 7} | way).items():
                self.ways[name][index] = value

    def inputs(self, length: int, copies: int = 1) -> Batch:
        """For an encoder."""
        last_rows = length * np.arange(1, copies + 1) - 1
        batch = self.step([Span(0, length)] * copies, last_rows, input_length=length)
        batch.encodes = True
        return batch

    def step(self, spans: list[Span], sample_rows: np.ndarray, input_length: int) -> Batch:
        positions = np.concatenate([np.arange(*span, dtype=np.int32) for span in spans])
        ways = positions[sample_rows] % len(WAYS)
        return Batch(
            tokens=self.tokens[positions],
            positions=positions,
            table_starts=np.zeros_like(positions),
            block_tables=self.blocks,
            sequence_starts=np.cumsum([0] + [span.end - span.start for span in spans], dtype=np.int32),
            copies=[],
            sample_rows=sample_rows.astype(np.int32),
            sampling=self.ways[ways],
            targets=np.full(len(sample_rows), -1, np.int32),
            biases=dict.fromkeys(np.flatnonzero(ways == BIASED).tolist(), self.bias),
            masks=dict.fromkeys(np.flatnonzero(ways == MASKED).tolist(), self.mask),
            input_lengths=np.full_like(positions, input_length),
            states=StateSlots(np.full(len(spans), SAVED_SLOT, np.int32), np.full_like(positions, NO_STATE)),
        )
