"""One sequence's place in a grammar."""

import time

import llguidance
import numpy as np

from .constraint import is_allowed
from .prefix import common_prefix_length

LOOK_AHEAD_SECONDS = 0.004  # for one draft's masks


class GrammarError(Exception):
    """The grammar proved too complex to follow, and so did its fallback if it had one."""


class GrammarConstraint:
    """A `Constraint`. The masks that it finds for a draft are kept, and used again as the guesses come true."""

    def __init__(self, matcher: llguidance.LLMatcher, fallback: llguidance.LLMatcher | None = None) -> None:
        self.matcher = matcher
        self.fallback = fallback  # shared with other sequences, so it is copied before use
        self.is_complete = False
        self.taken: list[int] = []
        self.guesses: list[int] = []  # tokens that may come next, of which none forces another
        self.masks: list[np.ndarray] = []  # what may come next, and then after each guess
        self.matcher_after_guesses: llguidance.LLMatcher | None = None  # made when it is needed
        self.last_mask_seconds = 0.0

    @property
    def num_taken(self) -> int:
        return len(self.taken)

    def advance(self, token: int | None) -> list[int]:
        """Take a token, or None at the start. Return the tokens that must follow it, which are taken too."""
        if token is not None:
            self.matcher.consume_token(token)
            self.taken.append(token)
        forced = self.matcher.compute_ff_tokens()
        if forced:
            self.matcher.consume_tokens(forced)
        self.is_complete = self.matcher.is_stopped()
        self._update_masks(token)
        if self.matcher.is_error():  # a matcher never raises
            self._switch_to_fallback()
            return self.advance(None)
        self.taken += forced
        return forced

    def allows(self, tokens: list[int]) -> bool:
        return self.matcher.validate_tokens(tokens) == len(tokens)

    def force(self, tokens: list[int]) -> list[int]:
        """Take tokens that were not drawn. Return them, and those that must follow."""
        self.matcher.consume_tokens(tokens)
        self.taken += tokens
        return tokens + self.advance(None)

    def look_ahead(self, draft: list[int]) -> int:
        """Find a draft's masks for as far as time and the grammar allow. Return how many tokens that is."""
        self._drop_guesses_unlike(draft)
        deadline = time.perf_counter() + LOOK_AHEAD_SECONDS
        for token in draft[len(self.guesses) :]:
            is_out_of_time = time.perf_counter() + self.last_mask_seconds > deadline
            if is_out_of_time or not self._add_guess(token):
                break
        return min(len(self.guesses), len(draft))

    def _update_masks(self, token_taken: int | None) -> None:
        if self.guesses and self.guesses[0] == token_taken:
            del self.guesses[0]
            del self.masks[0]
            return
        self.guesses = []
        self.matcher_after_guesses = None
        self.masks = [] if self.is_complete else [self._compute_mask(self.matcher)]

    def _switch_to_fallback(self) -> None:
        if not self.fallback:
            raise GrammarError(self.matcher.get_error())
        self.matcher = self.fallback.deep_copy()
        self.fallback = None
        self.matcher.consume_tokens(self.taken)

    def _drop_guesses_unlike(self, draft: list[int]) -> None:
        num_alike = common_prefix_length(self.guesses, draft)
        if num_alike < min(len(self.guesses), len(draft)):
            del self.guesses[num_alike:]
            del self.masks[num_alike + 1 :]
            self.matcher_after_guesses = None

    def _add_guess(self, token: int) -> bool:
        """Find the mask after one more guess. It fails if the token is barred, forces another, or ends the grammar."""
        if not is_allowed(token, self.masks[-1]):
            return False
        matcher = self.matcher_after_guesses
        if matcher is None:
            matcher = self.matcher.deep_copy()
            matcher.consume_tokens(self.guesses)
        self.matcher_after_guesses = None  # if this guess fails, the matcher has gone a token too far
        matcher.consume_token(token)
        if matcher.compute_ff_tokens() or matcher.is_stopped():
            return False
        mask = self._compute_mask(matcher)
        if matcher.is_error():
            return False
        self.guesses.append(token)
        self.masks.append(mask)
        self.matcher_after_guesses = matcher
        return True

    def _compute_mask(self, matcher: llguidance.LLMatcher) -> np.ndarray:
        started = time.perf_counter()
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        self.last_mask_seconds = time.perf_counter() - started
        return mask
