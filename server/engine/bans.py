"""The tokens that a model's generation config rules out, as a constraint on one sequence."""

from collections import defaultdict

import numpy as np

from .constraint import mask_without
from .protocol import Bans, Request


class BanConstraint:
    """Banned sequences and repeated n-grams are one rule: after certain tokens, a certain token may not come."""

    is_complete = False

    def __init__(self, bans: Bans, request: Request, vocab_size: int) -> None:
        self.bans = bans
        self.vocab_size = vocab_size
        self.end_tokens = request.end_tokens
        self.min_tokens = max(bans.min_tokens, request.min_tokens)
        self.tokens = request.prompt[request.num_input :]  # the decoder's: an encoder's input may be repeated
        self.num_taken = 0
        self.masks: list[np.ndarray] = []

        self.banned_after: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # by the tokens just before
        for *context, token in bans.sequences:
            if context or token not in request.end_tokens:  # an end token is never banned outright
                self.banned_after[tuple(context)].add(token)
        self.context_lengths = {len(context) for context in self.banned_after}
        if bans.repeated_ngram_size:
            self.context_lengths.add(bans.repeated_ngram_size - 1)
            for position in range(len(self.tokens)):
                self._ban_ngram_ending_at(position)

    def advance(self, token: int | None) -> list[int]:
        if token is not None:
            self._take(token)
        forced = []
        if self.num_taken == 0 and self.bans.forced_first is not None:
            forced.append(self.bans.forced_first)
            self._take(self.bans.forced_first)
        self.masks = [mask_without(self._banned_next(), self.vocab_size)]
        return forced

    def look_ahead(self, draft: list[int]) -> int:
        """A sequence with bans gets no drafts."""
        return 0

    def _take(self, token: int) -> None:
        self.tokens.append(token)
        self.num_taken += 1
        self._ban_ngram_ending_at(len(self.tokens) - 1)

    def _banned_next(self) -> set[int]:
        banned: set[int] = set()
        for length in self.context_lengths:
            start = max(len(self.tokens) - length, 0)
            banned.update(self.banned_after.get(tuple(self.tokens[start:]), ()))
        first_drawn = 0 if self.bans.forced_first is None else 1
        if self.num_taken == first_drawn:
            banned.update(self.bans.at_start)
        if self.num_taken < self.min_tokens:
            banned.update(self.end_tokens)
        return banned

    def _ban_ngram_ending_at(self, position: int) -> None:
        size = self.bans.repeated_ngram_size
        start = position + 1 - size
        if size > 0 and start >= 0:
            context = tuple(self.tokens[start:position])
            self.banned_after[context].add(self.tokens[position])
