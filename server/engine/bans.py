"""The tokens that a model's generation config rules out, as a constraint on one sequence."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .protocol import Bans, Request


class BanConstraint:
    is_complete = False

    def __init__(self, bans: Bans, request: Request, vocab_size: int) -> None:
        self.bans, self.vocab_size = bans, vocab_size
        self.end_tokens, self.min_tokens = request.end_tokens, max(bans.min_tokens, request.min_tokens)
        self.tokens = request.prompt[request.num_input :]
        self.num_taken = 0
        self.masks: list[np.ndarray] = []
        self.banned_after: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for *start, last in bans.sequences:
            if start or last not in request.end_tokens:
                self.banned_after[tuple(start)].add(last)
        size = bans.repeated_ngram_size
        self.lengths = {len(start) for start in self.banned_after} | ({size - 1} if size else set())
        for end in range(len(self.tokens) if size else 0):
            self._ban_ngram(end)

    def advance(self, token: int | None) -> list[int]:
        if token is not None:
            self.tokens.append(token)
            self.num_taken += 1
            self._ban_ngram(len(self.tokens) - 1)
        forced = self.bans.forced_first
        if forced is not None and self.num_taken == 0:
            return [forced, *self.advance(forced)]
        endings = (tuple(self.tokens[max(len(self.tokens) - length, 0) :]) for length in self.lengths)
        banned = set().union(*(self.banned_after.get(ending, ()) for ending in endings))
        if self.num_taken == (forced is not None):
            banned.update(self.bans.at_start)
        if self.num_taken < self.min_tokens:
            banned.update(self.end_tokens)
        self.masks = [mask_without(banned, self.vocab_size)]
        return []

    def look_ahead(self, draft: list[int]) -> int:
        return 0

    def _ban_ngram(self, end: int) -> None:
        """Rule out a repeat of the one whose last token is at `end`."""
        if 0 < self.bans.repeated_ngram_size <= end + 1:
            start = self.tokens[end + 1 - self.bans.repeated_ngram_size : end]
            self.banned_after[tuple(start)].add(self.tokens[end])


def mask_without(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    """If that would leave no token, it allows all."""
    allowed = np.ones(-(-vocab_size // 32) * 32, bool)
    allowed[[token for token in tokens if token < vocab_size]] = False
    allowed |= not allowed[:vocab_size].any()
    return np.packbits(allowed, bitorder="little").view(np.int32)
