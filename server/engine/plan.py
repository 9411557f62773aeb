"""One step's work, gathered a sequence at a time and then turned into a Batch, which says what each array means."""

from array import array
from dataclasses import dataclass

import numpy as np

from ...model.batch import SAMPLING, Batch, Bias, StateSlots
from .sequence import Sequence

Drafts = dict[Sequence, list[int]]  # guesses at the tokens that each sequence will draw next
DRAW = -1  # the target of a sample that draws a token, where others score a known one
INT32 = np.dtype(np.int32)


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step. The sequence may have moved on by the time that the result is read."""

    sequence: Sequence
    end: int  # the position after its last row, not counting a draft's
    first_sample: int  # an index into the step's result
    first_sample_position: int  # of the token that this sample draws or scores; past `end` if it has no samples
    draft: list[int] | None = None


class Plan:
    def __init__(self, max_rows: int, encodes: bool = False) -> None:
        self.max_rows = max_rows
        self.encodes = encodes
        self.copies: list[tuple[int, int]] = []

        # The cache's pool fills these in, for the models that have such layers.
        self.window_tables: array | None = None
        self.window_copies: list[tuple[int, int]] = []
        self.states: StateSlots | None = None
        self.state_copies: list[tuple[int, int]] = []

        # By sequence
        self.chunks: list[Chunk] = []
        self.sequence_starts = array("i")
        self.block_tables = array("i")

        # By row
        self.tokens = array("i")
        self.positions = array("i")
        self.table_starts = array("i")

        # By sample
        self.sample_rows = array("i")
        self.targets = array("i")
        self.sampling: list[bytes] = []
        self.biases: dict[int, Bias] = {}
        self.masks: dict[int, np.ndarray] = {}

    @property
    def num_rows(self) -> int:
        return len(self.tokens)

    @property
    def num_samples(self) -> int:
        return len(self.targets)

    def add(self, sequence: Sequence, end: int) -> None:
        """Compute a sequence's tokens up to `end`. Score those that need it, and draw one if none is left.

        The sequence is advanced at once, so that the next step can be planned while this one runs. This is called for
        every token, which is why it is one function and avoids the properties above.
        """
        tokens = sequence.tokens
        start = sequence.num_computed_tokens
        position = sequence.next_sample_position
        first_row = len(self.tokens)
        sample = len(self.targets)
        table_start = len(self.block_tables)

        self.chunks.append(Chunk(sequence, end, sample, position))
        self.sequence_starts.append(first_row)
        self.block_tables += sequence.block_table

        if end - start == 1:  # by far the commonest case, and three times as quick this way
            self.tokens.append(tokens[start])
            self.positions.append(start)
            self.table_starts.append(table_start)
        else:
            self.tokens.extend(tokens[start:end])
            self.positions.extend(range(start, end))
            self.table_starts.extend([table_start] * (end - start))

        while position <= end:
            self.sample_rows.append(first_row + (position - 1 - start))  # a token is predicted by the row before it
            self.sampling.append(sequence.packed_sampling)
            if position < len(tokens):
                self.targets.append(tokens[position])
            else:
                self.targets.append(DRAW)
                tokens.append(-1 - sample)  # the placeholder by which the next Batch can refer to it
                if sequence.edits_logits:
                    self._edit_logits(sample, sequence, position)
            position += 1
            sample += 1

        sequence.num_computed_tokens = end
        sequence.next_sample_position = position

    def add_draft(self, draft: list[int]) -> None:
        """Follow the sequence that was just added with guessed tokens, and draw after each of them too."""
        chunk = self.chunks[-1]
        chunk.draft = draft
        table_start = self.table_starts[-1]
        for position, token in enumerate(draft, start=chunk.end):
            row = len(self.tokens)
            self.tokens.append(token)
            self.positions.append(position)
            self.table_starts.append(table_start)

            sample = len(self.targets)
            self.sample_rows.append(row)
            self.sampling.append(chunk.sequence.packed_sampling)
            self.targets.append(DRAW)
            if chunk.sequence.edits_logits:
                self._edit_logits(sample, chunk.sequence, position + 1)

    def batch(self) -> Batch:
        """Call it once, after the last `add`."""
        self.sequence_starts.append(len(self.tokens))
        has_encoder = self.chunks[0].sequence.request.num_input > 0
        return Batch(
            tokens=np.frombuffer(self.tokens, INT32),
            positions=np.frombuffer(self.positions, INT32),
            table_starts=np.frombuffer(self.table_starts, INT32),
            block_tables=np.frombuffer(self.block_tables, INT32),
            sequence_starts=np.frombuffer(self.sequence_starts, INT32),
            copies=self.copies,
            sample_rows=np.frombuffer(self.sample_rows, INT32),
            sampling=np.frombuffer(b"".join(self.sampling), SAMPLING),
            targets=np.frombuffer(self.targets, INT32),
            biases=self.biases,
            masks=self.masks,
            encodes=self.encodes,
            input_lengths=self._input_length_by_row() if has_encoder else None,
            window_tables=np.frombuffer(self.window_tables, INT32) if self.window_tables else None,
            window_copies=self.window_copies,
            states=self.states,
            state_copies=self.state_copies,
        )

    def _edit_logits(self, sample: int, sequence: Sequence, position: int) -> None:
        if sequence.bias:
            self.biases[sample] = sequence.bias
        mask = sequence.mask_at(position)
        if mask is not None:
            self.masks[sample] = mask

    def _input_length_by_row(self) -> np.ndarray:
        input_lengths = np.array([chunk.sequence.request.num_input for chunk in self.chunks], INT32)
        rows_per_sequence = np.diff(self.sequence_starts)
        return input_lengths.repeat(rows_per_sequence)
