"""Before serving, prove on this card that the tuned kernels are right, and that no bucket changes a bit.

It aims at what Triton's interpreter cannot show: races, the order of a tensor core's sums, atomics and graphs.
"""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...arithmetic import ceil_div
from ...batch import Batch, Capacity, Result
from ...options import BackendOptions, Quantization
from ...program.program import Program
from ..reference.backend import ReferenceBackend
from ..reference.sampling import sample
from .memory import BLOCK_SIZE
from .probe import NUM_TOP, RUNNING_SLOT, SAVED_SLOT, Probe, Span

if TYPE_CHECKING:
    from .backend import CudaBackend

LENGTH = 1100  # three splits of the keys
NUM_COMPARED = 28  # positions, with the reference
INPUT_LENGTHS = [1, 3, 14, 50, 200]  # for an encoder, beside the longest
# Of an output's error to its size, by the products' type. Rounding gives up to 0.006, and a lost split of keys 0.2.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.1}
LOGPROB_TOLERANCE = 1e-3  # between two samplers with the same logits


class SelfCheck:
    """Of one form of model. A fault is told in a few words."""

    expected: torch.Tensor

    def __init__(
        self, program: Program, capacity: Capacity, device: torch.device, quantize: Quantization = "none"
    ) -> None:
        """Run the reference now, while the card is still empty."""
        self.capacity = capacity
        self.length = min(LENGTH, capacity.max_context, capacity.num_window_blocks * BLOCK_SIZE or LENGTH)
        # The one position, besides the first, that recurrent layers can go on from.
        self.saved_position = self.length // 2 if program.recurrences else None
        self.input_length = self.length // 3 + 1 if program.encoder else 0  # if a decoder follows
        self.probe = Probe(self.length, program.vocab_size, BLOCK_SIZE)
        options = BackendOptions(quantize=quantize, max_context=self.length, cache_tokens=self.length)
        self.expected = self._run_reference(ReferenceBackend(program, options, device, keep_weights=False))
        torch.cuda.empty_cache()

    @staticmethod
    def of(program: Program, capacity: Capacity, device: torch.device, quantize: Quantization = "none") -> SelfCheck:
        form = DecoderCheck if program.decoder else EncoderCheck
        return form(program, capacity, device, quantize)

    def find_fault(self, backend: CudaBackend) -> str | None:
        raise NotImplementedError

    def _run_reference(self, reference: ReferenceBackend) -> torch.Tensor:
        raise NotImplementedError

    def _compare_with_reference(self, found: torch.Tensor, dtype: torch.dtype) -> str | None:
        error = relative_error(found, self.expected)
        if error < TOLERANCES[dtype]:  # NaN is not
            return None
        return f"the tuned kernels differ from the reference by {error:.1%}"


class EncoderCheck(SelfCheck):
    """Inputs of several lengths: each alone, and then as many copies as fill each bucket."""

    @property
    def lengths(self) -> list[int]:
        return [length for length in INPUT_LENGTHS if length < self.length] + [self.length]

    def _run_reference(self, reference: ReferenceBackend) -> torch.Tensor:
        return torch.cat([output_of(reference, self.probe.inputs(length)) for length in self.lengths])

    def find_fault(self, backend: CudaBackend) -> str | None:
        alone = {length: run(backend, self.probe.inputs(length)) for length in self.lengths}
        if fault := self._compare_with_reference(torch.cat(list(alone.values())), backend.memory.dtype):
            return fault
        for bucket in backend.buckets:
            for length, vector in alone.items():
                copies = min(bucket // length, self.capacity.max_samples)
                if copies and (run(backend, self.probe.inputs(length, copies), bucket) != vector).any():
                    return f"a step of {bucket} rows changes the bits of a result"
        return None


class DecoderCheck(SelfCheck):
    """One sequence: first in order, with every position sampled, and then again in each bucket, filled two ways."""

    @property
    def compared(self) -> np.ndarray:
        """Positions. Most are late, where the most keys are merged."""
        offsets = np.sqrt(np.linspace(0, 1, NUM_COMPARED)) * (self.length - 1 - self.input_length)
        return np.unique(self.input_length + offsets.astype(int))

    def _run_reference(self, reference: ReferenceBackend) -> torch.Tensor:
        if self.input_length:
            output_of(reference, self.probe.inputs(self.input_length))
        spans = [Span(self.input_length, self.length)]
        batch = self.probe.step(spans, self.compared - self.input_length, self.input_length)
        return centered(output_of(reference, batch))

    def find_fault(self, backend: CudaBackend) -> str | None:
        if self.input_length:
            backend.launch(self.probe.inputs(self.input_length))()
        logits = []
        num_other_draws = 0
        first_results = np.zeros((self.length, 2 + NUM_TOP), np.int32)  # by position
        for start, end in self._in_order():
            batch = self._step([Span(start, end)])
            source = SAVED_SLOT if start == self.saved_position else RUNNING_SLOT
            set_slots(batch, source, target=SAVED_SLOT if end == self.saved_position else RUNNING_SLOT)
            result = backend.launch(batch)()
            first_results[start:end] = bits_of(result)
            output = backend.read_output(end - start)
            for index in np.flatnonzero(np.isin(batch.positions, self.compared)).tolist():
                logits.append(output[index].clone())
                num_other_draws += not self._is_reference_draw(output[index], batch, index, result)

        if fault := self._compare_with_reference(centered(torch.stack(logits)), backend.memory.dtype):
            return fault
        if num_other_draws > 1:  # one may be a near tie, which rounding decides
            return f"the sampler differs from the reference in {num_other_draws} of {len(logits)} draws"
        return self._compare_buckets(backend, first_results) or self._pass_a_token_on(backend, first_results)

    def _in_order(self) -> list[Span]:
        borders = {*range(self.input_length, self.length, self.capacity.max_samples), self.length}
        if self.saved_position is not None:
            borders.add(self.saved_position)
        return [Span(*pair) for pair in pairwise(sorted(borders))]

    def _from_a_state(self, span: Span) -> Span:
        """As many rows, from a position that the model can go on from."""
        if self.saved_position is None:
            return span
        start = self.saved_position if span.start >= self.saved_position else 0
        return Span(start, start + span.end - span.start)

    def _step(self, spans: list[Span]) -> Batch:
        """It has as many samples as may be, spread over its rows."""
        num_rows = sum(span.end - span.start for span in spans)
        rows = np.linspace(num_rows - 1, 0, min(num_rows, self.capacity.max_samples)).round().astype(int)
        return self.probe.step(spans, rows[::-1], self.input_length)

    def _is_reference_draw(self, logits: torch.Tensor, batch: Batch, index: int, result: Result) -> bool:
        expected = Result(*(np.zeros_like(field) for field in result[:4]))
        history = torch.from_numpy(self.probe.tokens[: batch.positions[index] + 1]).long()
        sample(logits, history, batch, index, expected)
        is_near = abs(result.logprobs[index] - expected.logprobs[index]) < LOGPROB_TOLERANCE
        return is_near and result.tokens[index] == expected.tokens[index]

    def _compare_buckets(self, backend: CudaBackend, first_results: np.ndarray) -> str | None:
        for bucket in backend.buckets:
            if 0 < self.input_length <= bucket:
                copies = min(bucket // self.input_length, self.capacity.max_samples)
                backend.launch(self.probe.inputs(self.input_length, copies), bucket)()
            for spans in (self._prompts(bucket), self._crowd(bucket)):
                batch = self._step(list(map(self._from_a_state, spans)))
                expected = first_results[batch.positions[batch.sample_rows]]
                if not np.array_equal(bits_of(backend.launch(batch, bucket)()), expected):
                    return f"a step of {bucket} rows changes the bits of a result"
        return None

    def _prompts(self, num_rows: int) -> list[Span]:
        """The fewest spans that have that many rows."""
        most = self.length - self.input_length
        lengths = [min(most, num_rows - done) for done in range(0, num_rows, most)]
        return [Span(self.length - length, self.length) for length in lengths[: self.capacity.max_samples]]

    def _crowd(self, num_rows: int) -> list[Span]:
        """The most spans that have that many rows, all along the sequence."""
        count = min(num_rows, self.capacity.max_samples)
        length = min(ceil_div(num_rows, count), self.length - self.input_length)
        ends = np.linspace(self.length, self.input_length + length, min(count, num_rows // length)).astype(int)
        return [Span(end - length, end) for end in ends.tolist()]

    def _pass_a_token_on(self, backend: CudaBackend, first_results: np.ndarray) -> str | None:
        """Launch a step that takes its token from the one before it, with no wait in between."""
        last = self.length - 1 if self.saved_position is None else self.saved_position + 1
        if not self.input_length < last < self.length:
            return None
        before = self._step([Span(last - 1, last)])
        before.targets[0] = self.probe.tokens[last]
        after = self._step([Span(last, last + 1)])
        after.tokens[0] = -1
        set_slots(before, SAVED_SLOT, target=RUNNING_SLOT)
        set_slots(after, RUNNING_SLOT, target=RUNNING_SLOT)
        backend.launch(before)
        if np.array_equal(bits_of(backend.launch(after)()), first_results[last : last + 1]):
            return None
        return "a step does not get its token from the one before it"


def set_slots(batch: Batch, source: int, target: int) -> None:
    """For a step of one span."""
    assert batch.states
    batch.states.sources[0] = source
    batch.states.targets[-1] = target


def output_of(reference: ReferenceBackend, batch: Batch) -> torch.Tensor:
    outputs = reference.forward(reference.program.stage(batch.encodes), batch)
    return deque(outputs, maxlen=1).pop().cpu()


def run(backend: CudaBackend, batch: Batch, bucket: int | None = None) -> torch.Tensor:
    backend.launch(batch, bucket)()
    return backend.read_output(len(batch.sample_rows))


def bits_of(result: Result) -> np.ndarray:
    logprobs = np.column_stack([result.logprobs, result.top_logprobs[:, :NUM_TOP]])
    return np.column_stack([result.tokens, logprobs.view(np.int32)])


def centered(logits: torch.Tensor) -> torch.Tensor:
    """What all of a row's logits share means nothing, and in GPT-2 would hide all else."""
    return logits - logits.mean(1, keepdim=True)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """That three rows in four stay under. The rest may be far off, as rounding can change which expert is chosen."""
    size = expected.square().sum(1).mean().sqrt()
    return ((found - expected).norm(dim=1) / size).quantile(0.75).item()
