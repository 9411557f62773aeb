"""Share out a step's attention among the card's programs. The host knows each sequence's length, and a graph cannot.

A task is one tile of a sequence's rows, against either all of its keys or one split of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...arithmetic import ceil_div
from ...batch import Batch

SPLIT_KEYS = 512
NUM_PARTIALS = 4096  # partial results, of a row and a split each: enough for two million keys while decoding


class Task(NamedTuple):
    """All of a sequence's tasks have the same record, and tell themselves apart by their numbers."""

    first_task: int
    first_row: int
    num_rows: int
    first_position: int
    table_start: int
    num_parts: int  # for each tile: 1, or as many as the sequence has splits
    first_partial: int  # it has one for each row and part, if there are several parts


TASK = np.dtype([(name, "i4") for name in Task._fields])
# The tasks of one launch.
TASK_RANGE = np.dtype([("start", "i4"), ("end", "i4"), ("records_at", "i4")])


class Sequence(NamedTuple):
    length: int  # with this step's rows
    first_row: int
    num_rows: int
    table_start: int


@dataclass(frozen=True)
class TaskPlanner:
    narrow_rows: int  # in a tile for decoding
    wide_rows: int  # in a tile for prompts
    narrow_until: int  # a bucket of no more rows than this has no wide tiles, and saves their launch
    num_partials: int  # that it may use
    enough_tiles: int  # wide ones, to keep the card busy with no splitting

    def has_wide_tiles(self, bucket: int) -> bool:
        return bucket > self.narrow_until

    def plan(self, batch: Batch, bucket: int) -> tuple[np.ndarray, int]:
        """The tasks, as rows of words, and how many of them are narrow. Those come first."""
        first_rows = batch.sequence_starts[:-1]
        row_counts = batch.sequence_starts[1:] - first_rows
        lengths = batch.positions[first_rows] + row_counts
        columns = lengths, first_rows, row_counts, batch.table_starts[first_rows]
        # The longest go first: they start soonest, and are split if not all can be.
        sequences = sorted(map(Sequence, *(column.tolist() for column in columns)), reverse=True)
        most_narrow_rows = self.narrow_rows if self.has_wide_tiles(bucket) else bucket
        narrow = [sequence for sequence in sequences if sequence.num_rows <= most_narrow_rows]
        wide = [sequence for sequence in sequences if sequence.num_rows > most_narrow_rows]
        num_wide_tiles = sum(ceil_div(sequence.num_rows, self.wide_rows) for sequence in wide)

        tasks = TaskList(self.num_partials)
        tasks.add(narrow, self.narrow_rows, may_split=True)
        num_narrow = tasks.count
        tasks.add(wide, self.wide_rows, may_split=num_wide_tiles < self.enough_tiles)
        return np.array(tasks.words, np.int32).reshape(-1, len(Task._fields)).repeat(tasks.copies, axis=0), num_narrow


class TaskList:
    """Plain Python is several times faster than numpy for the few sequences that matter most."""

    def __init__(self, most_partials: int) -> None:
        self.most_partials = most_partials
        self.num_partials = 0
        self.count = 0
        self.words: list[int] = []  # a TASK for each sequence
        self.copies: list[int] = []  # of each record

    def add(self, sequences: list[Sequence], tile_rows: int, may_split: bool) -> None:
        for length, first_row, num_rows, table_start in sequences:
            num_parts = ceil_div(length, SPLIT_KEYS)
            if not may_split or self.num_partials + num_parts * num_rows > self.most_partials:
                num_parts = 1
            num_tasks = ceil_div(num_rows, tile_rows) * num_parts
            self.words += Task(
                first_task=self.count,
                first_row=first_row,
                num_rows=num_rows,
                first_position=length - num_rows,
                table_start=table_start,
                num_parts=num_parts,
                first_partial=self.num_partials,
            )
            self.copies.append(num_tasks)
            self.count += num_tasks
            if num_parts > 1:
                self.num_partials += num_parts * num_rows
