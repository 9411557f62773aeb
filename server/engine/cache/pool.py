"""Which sequence holds which block, and what the released blocks still contain.

A block is an id, and the tokens that were computed into it. Full blocks are shared; a block that matches only in part
is copied. A block that nobody holds stays in the tree until its room is needed.

Blocks are for full attention. What other kinds of layer need is hung on the same tree, by windows.py and states.py.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from functools import partial
from typing import NamedTuple

from ....model.arithmetic import ceil_div
from ....model.batch import Capacity
from ..plan import Plan
from ..sequence import Sequence
from .states import StatePool
from .tree import ROOT_ID, Block
from .windows import WindowPool


class CachedPrefix(NamedTuple):
    length: int  # in tokens, that every layer can go on from
    full_blocks: list[Block]
    partial_block: Block | None  # it starts with the rest of the prefix
    num_matched: int  # tokens that the tree has. It is past `length` if a window or a state is missing there


class SavedSearch(NamedTuple):
    """The full blocks that a waiting sequence has matched, so that its next search need not start from the root."""

    blocks: list[Block]
    last_block_tokens: list[int]

    @property
    def is_valid(self) -> bool:
        """Eviction replaces a block's list of tokens, and no block is evicted before its children."""
        return self.blocks[-1].tokens is self.last_block_tokens


class BlockPool:
    """Each block that has been used is in one of three states: held, evictable or free."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.num_blocks = capacity.num_blocks
        self.block_size = capacity.block_size
        self.windows = WindowPool(capacity) if capacity.window else None
        self.states = StatePool(capacity) if capacity.num_states else None
        self.roots: defaultdict[int, Block] = defaultdict(lambda: Block(ROOT_ID))  # by tenant
        self.blocks: list[Block] = []  # by id; it grows only when needed, so that unused memory stays untouched
        self.evictable: OrderedDict[int, Block] = OrderedDict()  # in the tree but not held; the next to go is first
        self.free: list[Block] = []  # neither held nor in the tree
        self.num_searched = 0  # blocks, in all searches for a prefix

    @property
    def num_held(self) -> int:
        return len(self.blocks) - len(self.free) - len(self.evictable)

    def levels(self) -> dict[str, int]:
        """For /metrics."""
        capacity = self.capacity
        windows = self.windows
        num_snapshots = len(self.states.snapshots) if self.states else 0
        num_window_blocks = len(windows.ref_counts) if windows else 0
        num_states = self.states.num_used if self.states else 0
        touched_bytes = len(self.blocks) * capacity.block_bytes
        touched_bytes += num_window_blocks * capacity.window_block_bytes + num_states * capacity.state_bytes
        return {
            "kv_blocks_used": self.num_held,
            "kv_blocks": self.num_blocks,
            "window_blocks_used": windows.num_held if windows else 0,
            "window_blocks": capacity.num_window_blocks,
            "snapshots": num_snapshots,
            "snapshot_bytes": num_snapshots * capacity.state_bytes,
            "snapshot_bytes_limit": capacity.num_states * capacity.state_bytes,
            "cache_bytes": touched_bytes,
        }

    def find_prefix(self, sequence: Sequence, max_length: int) -> CachedPrefix:
        """The longest prefix of a sequence that the cache has, up to `max_length` tokens."""
        saved = sequence.saved_search
        full_blocks = saved.blocks if saved and saved.is_valid else []
        partial_block = None
        length = max_length
        for start in range(len(full_blocks) * self.block_size, max_length, self.block_size):
            parent = full_blocks[-1] if full_blocks else self.roots[sequence.request.tenant]
            end = min(start + self.block_size, max_length)
            child, num_shared = parent.closest_child(sequence.tokens[start:end])
            self.num_searched += 1
            if child is None or num_shared < self.block_size:
                partial_block = child
                length = start + num_shared
                break
            full_blocks.append(child)
        sequence.saved_search = SavedSearch(full_blocks, full_blocks[-1].tokens) if full_blocks else None
        matched = CachedPrefix(length, full_blocks, partial_block, num_matched=length)
        return self._usable_part(sequence, matched) if self.windows or self.states else matched

    def _usable_part(self, sequence: Sequence, matched: CachedPrefix) -> CachedPrefix:
        """The longest that ends at a snapshot, and has the window before it."""
        path = matched.full_blocks + ([matched.partial_block] if matched.partial_block else [])
        parents = [self.roots[sequence.request.tenant], *path]
        length = matched.length
        while True:
            with_state = self.states.usable_length(sequence, parents, length) if self.states else length
            length = self.windows.usable_length(path, with_state) if self.windows else with_state
            if length == with_state:
                break
        self.num_searched += (matched.length - length) // self.block_size
        num_full, rest = divmod(length, self.block_size)
        return CachedPrefix(length, path[:num_full], path[num_full] if rest else None, matched.length)

    def admit(self, sequence: Sequence, prefix: CachedPrefix, plan: Plan) -> bool:
        """Give a sequence its prefix and room for its other tokens. If they do not fit, do nothing and return False.

        What the step must copy first is added to its plan.
        """
        step_end = min(len(sequence.tokens), prefix.length + self.capacity.max_rows)
        if not self._has_room(sequence, prefix, step_end):
            return False
        sequence.num_computed_tokens = prefix.length
        sequence.num_published_tokens = prefix.length
        sequence.fork_position = prefix.num_matched
        sequence.saved_search = None
        for block in prefix.full_blocks:
            self._hold(block)
            sequence.block_table.append(block.id)

        # These two go first, because taking blocks may evict the partial one, and its window block with it.
        if self.windows:
            self.windows.admit(sequence, prefix.full_blocks, prefix.partial_block, step_end, plan)
        if self.states:
            self.states.admit(sequence, self._parent_of(sequence, len(prefix.full_blocks)), plan)
        self._reserve_blocks(sequence, len(sequence.tokens))
        if prefix.partial_block:
            first_own_block = sequence.block_table[len(prefix.full_blocks)]
            plan.copies.append((prefix.partial_block.id, first_own_block))
        return True

    def _has_room(self, sequence: Sequence, prefix: CachedPrefix, step_end: int) -> bool:
        num_already_held = len([block for block in prefix.full_blocks if block.ref_count])
        num_needed = ceil_div(len(sequence.tokens), self.block_size) - num_already_held
        return (
            num_needed <= self.num_blocks - self.num_held
            and (not self.windows or self.windows.has_room(prefix.full_blocks, prefix.length, step_end))
            and (not self.states or self.states.has_room)
        )

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Make room for a step that computes a sequence up to `length`. Return False if it runs out first."""
        return self._reserve_blocks(sequence, length) and (not self.windows or self.windows.reserve(sequence, length))

    def _reserve_blocks(self, sequence: Sequence, length: int) -> bool:
        while len(sequence.block_table) * self.block_size < length:
            block = self._find_unheld_block()
            if block is None:
                return False
            self._hold(block)
            sequence.block_table.append(block.id)
        return True

    def complete(self, plan: Plan) -> None:
        """Add what sliding and recurrent layers need to a plan that has all its rows."""
        if self.windows:
            plan.window_tables = self.windows.tables_for(plan)
        if self.states:
            plan.states = self.states.slots_for(plan)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Have a sequence go on from `length`, or from the last position before it that it has a state for."""
        with_state = [position for position in sequence.states if position <= length]
        sequence.num_computed_tokens = max(with_state, default=length)

    def publish(self, sequence: Sequence, length: int) -> None:
        """Put a sequence's first `length` tokens in the tree, where others can find them."""
        if sequence.request.num_input:  # with an encoder, each position depends on the whole input
            return
        if length <= sequence.num_published_tokens:
            return
        size = self.block_size
        table = sequence.block_table
        for index in range(sequence.num_published_tokens // size, ceil_div(length, size)):
            block = self.blocks[table[index]]
            parent = self._parent_of(sequence, index)
            tokens = sequence.tokens[index * size : min((index + 1) * size, length)]
            duplicate, num_shared = parent.closest_child(tokens)
            if duplicate is None or num_shared < len(tokens):
                block.detach()  # it may be there with fewer tokens
                block.attach(parent, tokens)
            elif num_shared == size:
                # The duplicate has the same bits. Moving to it keeps all that follows this prefix under one block.
                self._hold(duplicate)
                table[index] = duplicate.id
                self._evict(block)
                self._drop(block)
            if self.windows and self.blocks[table[index]].tokens:
                self.windows.publish(sequence.window_table[index], self.blocks[table[index]])
        sequence.num_published_tokens = length
        if self.windows:
            self.windows.slide(sequence)
        if self.states:
            self.states.publish(sequence, partial(self._parent_of, sequence))

    def release(self, sequence: Sequence) -> None:
        """Take back a sequence's blocks. What it computed stays in the tree until it is evicted."""
        if not sequence.block_table:  # a drafter's, which never found room
            return
        self.rewind(sequence, sequence.num_computed_tokens)
        self.publish(sequence, sequence.num_computed_tokens)
        if self.windows:
            self.windows.release(sequence)
        if self.states:
            self.states.release(sequence, partial(self._parent_of, sequence))
        while sequence.block_table:  # last first, so that a block is evicted only after its children
            self._drop(self.blocks[sequence.block_table.pop()])
        sequence.num_computed_tokens = 0
        sequence.num_published_tokens = 0

    def _parent_of(self, sequence: Sequence, index: int) -> Block:
        """Of one of its blocks. All before that must be published."""
        return self.blocks[sequence.block_table[index - 1]] if index else self.roots[sequence.request.tenant]

    def _evict(self, block: Block) -> None:
        block.detach()
        if self.windows:
            self.windows.forget(block)
        if self.states:
            self.states.forget(block)

    def _find_unheld_block(self) -> Block | None:
        """Eviction is the last resort. The caller must hold the block."""
        if self.free:
            return self.free.pop()
        if len(self.blocks) < self.num_blocks:
            block = Block(id=len(self.blocks))
            self.blocks.append(block)
            return block
        if self.evictable:
            block = next(iter(self.evictable.values()))
            self._evict(block)
            return block
        return None

    def _hold(self, block: Block) -> None:
        self.evictable.pop(block.id, None)
        block.ref_count += 1

    def _drop(self, block: Block) -> None:
        block.ref_count -= 1
        if block.ref_count > 0:
            return
        if block.tokens:
            self.evictable[block.id] = block
        else:
            self.free.append(block)
