"""Published blocks form a tree in which a path from the root spells a prefix. Tokens are compared, never hashes."""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from ..prefix import common_prefix_length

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
