"""Sliding layers' blocks, which a sequence holds only for its window.

A window block is published by tying it to the block in the tree that has the same tokens. Behind the window it is
freed, unless a later prompt is likely to go on from there.
"""

from array import array
from collections import OrderedDict

from ....model.arithmetic import ceil_div
from ....model.batch import Capacity
from ..plan import Plan
from ..sequence import Sequence
from .tree import Block

KEPT_AT_START = 2048  # tokens, for a system prompt
KEPT_AT_END = 1024  # of a prompt, besides their window: for another question about the same text


class WindowPool:
    """As in BlockPool, each that has been used is held, evictable or free. Here one is just its id."""

    def __init__(self, capacity: Capacity) -> None:
        self.num_blocks = capacity.num_window_blocks
        self.block_size = capacity.block_size
        self.window = capacity.window
        self.ref_counts: list[int] = []
        self.published: dict[Block, int] = {}
        self.owners: dict[int, Block] = {}  # the same, the other way
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the next to go is first
        self.free: list[int] = []
        self.kept: set[int] = set()  # published ones that some sequence found worth keeping, whatever later ones find

    @property
    def num_held(self) -> int:
        return len(self.ref_counts) - len(self.free) - len(self.evictable)

    def usable_length(self, path: list[Block], length: int) -> int:
        """The longest prefix of a path, up to `length`, whose window is all there."""
        index = ceil_div(length, self.block_size) - 1
        while index >= self._first_seen_by(length):
            if path[index] not in self.published:
                length = index * self.block_size
            index -= 1
        return length

    def has_room(self, full_blocks: list[Block], length: int, step_end: int) -> bool:
        first = self._first_seen_by(length)
        num_already_held = len([block for block in full_blocks[first:] if self.ref_counts[self.published[block]]])
        num_needed = ceil_div(step_end, self.block_size) - first - num_already_held
        return num_needed <= self.num_blocks - self.num_held

    def admit(
        self, sequence: Sequence, full_blocks: list[Block], partial_block: Block | None, step_end: int, plan: Plan
    ) -> None:
        first = self._first_seen_by(sequence.num_computed_tokens)
        sequence.first_window_block = first
        sequence.window_table.extend([0] * first)
        for block in full_blocks[first:]:
            self._hold(sequence, self.published[block])
        source = self.published[partial_block] if partial_block else None
        self.reserve(sequence, step_end)
        if source is not None:
            plan.window_copies.append((source, sequence.window_table[len(full_blocks)]))

    def reserve(self, sequence: Sequence, length: int) -> bool:
        while len(sequence.window_table) * self.block_size < length:
            if not self.free and len(self.ref_counts) < self.num_blocks:
                self.free.append(len(self.ref_counts))
                self.ref_counts.append(0)
            elif not self.free and self.evictable:
                self.forget(self.owners[next(iter(self.evictable))])
            if not self.free:
                return False
            self._hold(sequence, self.free.pop())
        return True

    def tables_for(self, plan: Plan) -> array:
        """Each is padded to the length of its block table."""
        tables = array("i")
        for chunk in plan.chunks:
            sequence = chunk.sequence
            tables += sequence.window_table
            tables.frombytes(bytes(tables.itemsize * (len(sequence.block_table) - len(sequence.window_table))))
        return tables

    def publish(self, window_block: int, block: Block) -> None:
        if block not in self.published:
            self.published[block] = window_block
            self.owners[window_block] = block

    def slide(self, sequence: Sequence) -> None:
        """Let go of what is behind the window of its last full block, from where a later prompt can always go on."""
        last_border = sequence.num_published_tokens // self.block_size * self.block_size
        while sequence.first_window_block < self._first_seen_by(last_border):
            index = sequence.first_window_block
            self._drop(sequence.window_table[index], keep=self._is_worth_keeping(sequence, index))
            sequence.first_window_block += 1

    def release(self, sequence: Sequence) -> None:
        for window_block in sequence.window_table[sequence.first_window_block :]:
            self._drop(window_block, keep=True)
        del sequence.window_table[:]

    def forget(self, block: Block) -> None:
        """Untie its window block, if it has one."""
        window_block = self.published.pop(block, None)
        if window_block is None:
            return
        del self.owners[window_block]
        self.kept.discard(window_block)
        if window_block in self.evictable:
            del self.evictable[window_block]
            self.free.append(window_block)

    def _first_seen_by(self, position: int) -> int:
        """An index into a table."""
        return max(position + 1 - self.window, 0) // self.block_size

    def _is_worth_keeping(self, sequence: Sequence, index: int) -> bool:
        def serves(first_position: int, last_position: int) -> bool:
            return self._first_seen_by(first_position - self.block_size) <= index <= last_position // self.block_size

        prompt_end = sequence.num_prompt_tokens
        fork = sequence.fork_position
        return serves(0, KEPT_AT_START) or serves(prompt_end - KEPT_AT_END, prompt_end) or serves(fork, fork)

    def _hold(self, sequence: Sequence, window_block: int) -> None:
        self.evictable.pop(window_block, None)
        self.ref_counts[window_block] += 1
        sequence.window_table.append(window_block)

    def _drop(self, window_block: int, keep: bool) -> None:
        if keep and window_block in self.owners:
            self.kept.add(window_block)
        self.ref_counts[window_block] -= 1
        if self.ref_counts[window_block] > 0:
            return
        if window_block not in self.owners:
            self.free.append(window_block)
            return
        self.evictable[window_block] = None
        if window_block not in self.kept:
            self.forget(self.owners[window_block])
