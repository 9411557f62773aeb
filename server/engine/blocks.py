"""The cache's blocks: who holds which, and what the released ones still contain.

Computed blocks form a tree in which a path spells a prefix. Prefixes are compared token by token, never
by hash. Full blocks are shared; a block that matches only in part is copied.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from .sequence import Sequence

by_tokens = attrgetter("tokens")


def count_shared(first: list[int], second: list[int]) -> int:
    """How many leading tokens are the same."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(eq=False, slots=True)
class Block:
    id: int
    holders: int = 0
    tokens: list[int] = field(default_factory=list)  # empty unless it is in the tree
    parent: Block | None = None
    children: list[Block] = field(default_factory=list)  # sorted by tokens

    def closest_child(self, tokens: list[int]) -> tuple[Block | None, int]:
        """The child that shares the most leading tokens, and how many. In sorted order it is a neighbour."""
        index, best, most = bisect_left(self.children, tokens, key=by_tokens), None, 0
        for child in self.children[max(index - 1, 0) : index + 1]:
            if child.tokens == tokens:
                return child, len(tokens)
            if (shared := count_shared(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most

    def detach(self) -> None:
        if self.parent:
            del self.parent.children[bisect_left(self.parent.children, self.tokens, key=by_tokens)]
        self.parent, self.tokens = None, []


class Prefix(NamedTuple):
    length: int
    shared: list[Block]
    partial: Block | None


class Bookmark(NamedTuple):
    """Whole blocks that a waiting sequence has matched. They still do while the last holds the very same `tokens`."""

    blocks: list[Block]
    tokens: list[int]


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.roots: defaultdict[int, Block] = defaultdict(lambda: Block(-1))  # by tenant
        self.blocks: list[Block] = []  # grows only when needed, so that unused memory stays untouched
        self.empty: list[Block] = []
        self.idle: OrderedDict[int, Block] = OrderedDict()  # in the tree but not held; the next to go is first
        self.num_compared = 0  # blocks, in all searches for a prefix

    @property
    def num_held(self) -> int:
        return len(self.blocks) - len(self.empty) - len(self.idle)

    def find_prefix(self, sequence: Sequence, limit: int) -> Prefix:
        """The longest cached prefix of at most `limit` tokens. A search goes on from where the last one ended."""
        bookmark, size = sequence.bookmark, self.block_size
        is_valid = bookmark and bookmark.blocks[-1].tokens is bookmark.tokens  # a block goes only after its children
        shared = bookmark.blocks if bookmark and is_valid else []
        prefix = Prefix(limit, shared, None)
        for start in range(len(shared) * size, limit, size):
            parent = shared[-1] if shared else self.roots[sequence.request.tenant]
            child, count = parent.closest_child(sequence.tokens[start : min(start + size, limit)])
            self.num_compared += 1
            if child is None or count < size:
                prefix = Prefix(start + count, shared, child)
                break
            shared.append(child)
        sequence.bookmark = Bookmark(shared, shared[-1].tokens) if shared else None
        return prefix

    def admit(self, sequence: Sequence, prefix: Prefix, copies: list[tuple[int, int]]) -> bool:
        """Give a sequence its prefix and room for its other tokens, or nothing if they do not fit."""
        needed = -(-len(sequence.tokens) // self.block_size) - sum(block.holders > 0 for block in prefix.shared)
        if needed > self.num_blocks - self.num_held:
            return False
        sequence.blocks.extend(self._hold(block) for block in prefix.shared)
        self.grow(sequence, len(sequence.tokens))
        if prefix.partial:
            copies.append((prefix.partial.id, sequence.blocks[len(prefix.shared)]))
        sequence.num_computed = sequence.num_published = prefix.length
        sequence.bookmark = None
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens, and say whether there was enough."""
        while len(sequence.blocks) * self.block_size < length:
            if self.empty:
                block = self.empty.pop()
            elif len(self.blocks) < self.num_blocks:
                self.blocks.append(block := Block(len(self.blocks)))
            elif self.idle:
                block = next(iter(self.idle.values()))
                block.detach()
            else:
                return False
            sequence.blocks.append(self._hold(block))
        return True

    def publish(self, sequence: Sequence, length: int) -> None:
        """Let others find a sequence's first `length` tokens. With an encoder they depend on the whole input."""
        if sequence.request.num_input:
            return
        size, ids, root = self.block_size, sequence.blocks, self.roots[sequence.request.tenant]
        for index in range(sequence.num_published // size, -(-length // size)):
            block, parent = self.blocks[ids[index]], self.blocks[ids[index - 1]] if index else root
            tokens = sequence.tokens[index * size : min((index + 1) * size, length)]
            twin, shared = parent.closest_child(tokens)
            if twin is None or shared < len(tokens):
                block.detach()
                block.tokens, block.parent = tokens, parent
                insort(parent.children, block, key=by_tokens)
            elif shared == size:
                # The twin has the same bits. Moving to it keeps all that follows this prefix under one block.
                ids[index] = self._hold(twin)
                block.detach()
                self._drop(block)
        sequence.num_published = length

    def release(self, sequence: Sequence) -> None:
        if sequence.num_computed > sequence.num_published:
            self.publish(sequence, sequence.num_computed)
        # Last first, so that a block is evicted only after its children.
        while sequence.blocks:
            self._drop(self.blocks[sequence.blocks.pop()])
        sequence.num_computed = sequence.num_published = 0

    def _hold(self, block: Block) -> int:
        self.idle.pop(block.id, None)
        block.holders += 1
        return block.id

    def _drop(self, block: Block) -> None:
        block.holders -= 1
        if block.holders == 0 and block.tokens:
            self.idle[block.id] = block
        elif block.holders == 0:
            self.empty.append(block)
