"""One step's work, gathered a sequence at a time and then turned into a Batch."""

from array import array

import numpy as np

from ...model.batch import SAMPLING, Batch, Bias
from .sequence import Sequence

Drafts = dict[Sequence, list[int]]


class Plan:
    def __init__(self, max_rows: int, encodes: bool = False) -> None:
        self.max_rows, self.encodes = max_rows, encodes
        # A sequence, the end of its rows, its first sample, and the position which that sample predicts.
        self.chunks: list[tuple[Sequence, int, int, int]] = []
        self.drafts: Drafts = {}
        self.copies: list[tuple[int, int]] = []
        self.tokens, self.positions, self.tables, self.blocks = array("i"), array("i"), array("i"), array("i")
        self.starts, self.sample_rows, self.targets = array("i"), array("i"), array("i")
        self.settings: list[bytes] = []
        self.biases: dict[int, Bias] = {}
        self.masks: dict[int, np.ndarray] = {}

    def add(self, sequence: Sequence, end: int) -> None:
        """Compute a sequence's tokens up to `end`. Score those that need it, and draw one if none is left."""
        tokens, start, row = sequence.tokens, sequence.num_computed, len(self.tokens)
        self.chunks.append((sequence, end, len(self.targets), sequence.next_scored))
        self.starts.append(row)
        if end - start == 1:  # by far the commonest case, and three times as quick this way
            self.tokens.append(tokens[start])
            self.positions.append(start)
            self.tables.append(len(self.blocks))
        else:
            self.tokens.extend(tokens[start:end])
            self.positions.extend(range(start, end))
            self.tables.extend([len(self.blocks)] * (end - start))
        self.blocks += sequence.blocks
        sequence.num_computed = end

        while (position := sequence.next_scored) <= end:
            sequence.next_scored += 1
            sample = len(self.targets)
            self.sample_rows.append(row + position - 1 - start)
            self.settings.append(sequence.settings)
            if position < len(tokens):
                self.targets.append(tokens[position])
                continue
            self.targets.append(-1)
            tokens.append(-1 - sample)
            if sequence.edits_logits:
                self._edit(sequence, position)

    def add_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """Follow the sequence that was just added with guessed tokens, and draw after each of them too."""
        self.drafts[sequence] = draft
        for position, token in enumerate(draft, sequence.num_computed):
            self.sample_rows.append(len(self.tokens))
            self.tokens.append(token)
            self.positions.append(position)
            self.tables.append(self.tables[-1])
            self.settings.append(sequence.settings)
            self.targets.append(-1)
            self._edit(sequence, position + 1)

    def _edit(self, sequence: Sequence, position: int) -> None:
        sample = len(self.targets) - 1
        if sequence.bias:
            self.biases[sample] = sequence.bias
        if (mask := sequence.mask_at(position)) is not None:
            self.masks[sample] = mask

    def batch(self) -> Batch:
        self.starts.append(len(self.tokens))
        input_lengths = None
        if self.chunks[0][0].request.num_input:
            lengths = np.array([chunk[0].request.num_input for chunk in self.chunks], np.int32)
            input_lengths = lengths.repeat(np.diff(self.starts))
        return Batch(
            tokens=np.frombuffer(self.tokens, np.int32),
            positions=np.frombuffer(self.positions, np.int32),
            table_starts=np.frombuffer(self.tables, np.int32),
            block_tables=np.frombuffer(self.blocks, np.int32),
            sequence_starts=np.frombuffer(self.starts, np.int32),
            copies=self.copies,
            sample_rows=np.frombuffer(self.sample_rows, np.int32),
            sampling=np.frombuffer(b"".join(self.settings), SAMPLING),
            targets=np.frombuffer(self.targets, np.int32),
            biases=self.biases,
            masks=self.masks,
            encodes=self.encodes,
            input_lengths=input_lengths,
        )
