"""The KV cache's bookkeeping: which sequence holds which block, and what the released blocks still contain.

The keys and values themselves are the back end's. Here a block is an id, and the tokens that were computed into it.

Published blocks form a tree in which a path from the root spells a prefix. Prefixes are compared token by token, never
by hash. Full blocks are shared; a block that matches only in part is copied. A block that nobody holds stays in the
tree until its room is needed.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ...model.arithmetic import ceil_div
from .prefix import common_prefix_length
from .sequence import Sequence

ROOT_ID = -1  # a root holds no tokens, and is no block of the back end's
by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    id: int
    ref_count: int = 0  # the sequences that hold it
    tokens: list[int] = field(default_factory=list)  # empty unless it is in the tree; replaced, never changed in place
    parent: Block | None = None
    children: list[Block] = field(default_factory=list)  # sorted by tokens

    def closest_child(self, tokens: list[int]) -> tuple[Block | None, int]:
        """The child that shares the most leading tokens, and how many."""
        # It must be on one side or the other of where `tokens` would be sorted in.
        index = bisect_left(self.children, tokens, key=by_tokens)
        closest = None
        most_shared = 0
        for child in self.children[max(index - 1, 0) : index + 1]:
            if child.tokens == tokens:
                return child, len(tokens)
            num_shared = common_prefix_length(child.tokens, tokens)
            if num_shared > most_shared:
                closest = child
                most_shared = num_shared
        return closest, most_shared

    def attach(self, parent: Block, tokens: list[int]) -> None:
        self.parent = parent
        self.tokens = tokens
        insort(parent.children, self, key=by_tokens)

    def detach(self) -> None:
        """Leave the tree, if it is in it."""
        if self.parent:
            siblings = self.parent.children
            del siblings[bisect_left(siblings, self.tokens, key=by_tokens)]
        self.parent = None
        self.tokens = []


class CachedPrefix(NamedTuple):
    length: int  # in tokens
    full_blocks: list[Block]
    partial_block: Block | None  # it starts with the rest of the prefix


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

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.roots: defaultdict[int, Block] = defaultdict(lambda: Block(ROOT_ID))  # by tenant
        self.blocks: list[Block] = []  # by id; it grows only when needed, so that unused memory stays untouched
        self.evictable: OrderedDict[int, Block] = OrderedDict()  # in the tree but not held; the next to go is first
        self.free: list[Block] = []  # neither held nor in the tree
        self.num_searched = 0  # blocks, in all searches for a prefix

    @property
    def num_held(self) -> int:
        return len(self.blocks) - len(self.free) - len(self.evictable)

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
        return CachedPrefix(length, full_blocks, partial_block)

    def admit(self, sequence: Sequence, prefix: CachedPrefix, copies: list[tuple[int, int]]) -> bool:
        """Give a sequence its prefix and room for its other tokens. If they do not fit, do nothing and return False.

        A block that the next step must copy first is appended to `copies`, as (from, to).
        """
        num_already_held = len([block for block in prefix.full_blocks if block.ref_count])
        num_needed = ceil_div(len(sequence.tokens), self.block_size) - num_already_held
        if num_needed > self.num_blocks - self.num_held:
            return False
        for block in prefix.full_blocks:
            self._hold(block)
            sequence.block_table.append(block.id)
        self.reserve(sequence, len(sequence.tokens))
        if prefix.partial_block:
            first_own_block = sequence.block_table[len(prefix.full_blocks)]
            copies.append((prefix.partial_block.id, first_own_block))
        sequence.num_computed_tokens = prefix.length
        sequence.num_published_tokens = prefix.length
        sequence.saved_search = None
        return True

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Add blocks to a sequence until it has room for `length` tokens. Return False if they run out first."""
        while len(sequence.block_table) * self.block_size < length:
            block = self._find_unheld_block()
            if block is None:
                return False
            self._hold(block)
            sequence.block_table.append(block.id)
        return True

    def publish(self, sequence: Sequence, length: int) -> None:
        """Put a sequence's first `length` tokens in the tree, where others can find them."""
        if sequence.request.num_input:  # with an encoder, each position depends on the whole input
            return
        size = self.block_size
        table = sequence.block_table
        for index in range(sequence.num_published_tokens // size, ceil_div(length, size)):
            block = self.blocks[table[index]]
            parent = self.blocks[table[index - 1]] if index else self.roots[sequence.request.tenant]
            tokens = sequence.tokens[index * size : min((index + 1) * size, length)]
            duplicate, num_shared = parent.closest_child(tokens)
            if duplicate is None or num_shared < len(tokens):
                block.detach()  # it may be there with fewer tokens
                block.attach(parent, tokens)
            elif num_shared == size:
                # The duplicate has the same bits. Moving to it keeps all that follows this prefix under one block.
                self._hold(duplicate)
                table[index] = duplicate.id
                block.detach()
                self._drop(block)
        sequence.num_published_tokens = length

    def release(self, sequence: Sequence) -> None:
        """Take back a sequence's blocks. What it computed stays in the tree until it is evicted."""
        if sequence.num_computed_tokens > sequence.num_published_tokens:
            self.publish(sequence, sequence.num_computed_tokens)
        while sequence.block_table:  # last first, so that a block is evicted only after its children
            self._drop(self.blocks[sequence.block_table.pop()])
        sequence.num_computed_tokens = 0
        sequence.num_published_tokens = 0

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
            block.detach()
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
