"""What the engine needs of anything that limits a sequence's tokens, and the masks in which it says so.

A mask has a bit for each token of the vocabulary, 32 to an int32, lowest first. A set bit allows the token.
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ...model.arithmetic import round_up

BITS_PER_WORD = 32


class Constraint(Protocol):
    """A grammar, or a model's bans. The engine knows only this, because a bare GPU host may lack llguidance."""

    @property
    def masks(self) -> list[np.ndarray]:
        """For the next token, and then for the one after each token that `look_ahead` passed."""

    @property
    def is_complete(self) -> bool:
        """Whether no token may follow."""

    @property
    def num_taken(self) -> int:
        """How many tokens of the reply it has seen or forced."""

    def advance(self, token: int | None) -> list[int]:
        """Take a token, or None at the start. Return the tokens that must follow it, which are taken too."""

    def look_ahead(self, draft: list[int]) -> int:
        """Find masks for the start of a draft, without taking it. Return how many of its tokens a step can check."""


def is_allowed(token: int, mask: np.ndarray) -> bool:
    word, bit = divmod(token, BITS_PER_WORD)
    return bool((mask[word] >> bit) & 1)


def mask_without(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    """A mask that allows all other tokens. If that would leave none, it allows every token."""
    allowed = np.ones(round_up(vocab_size, BITS_PER_WORD), bool)
    allowed[[token for token in tokens if token < vocab_size]] = False
    if not allowed[:vocab_size].any():
        allowed[:] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
