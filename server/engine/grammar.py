"""Grammars, compiled by llguidance, and one sequence's place in one."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

import llguidance
import numpy as np

from ...model.checkpoint.folder import Folder
from ...model.tokenizer.tokenizer import Tokenizer
from .blocks import count_shared

LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the user's schema and text
CACHED = 64
STACK_BYTES = 64 << 20
MOST_COMPILING = 512  # each has a thread, so that a slow one holds up no other
LONGEST_SPELLED = 16  # bytes in a token
LOOK_AHEAD_SECONDS = 0.004  # for one draft's masks


def use_deep_stacks() -> None:
    """For threads started from now on. llguidance recurses through a schema, and an overflow would kill the process.

    The API's limit on the objects in a schema keeps it well within them.
    """
    threading.stack_size(STACK_BYTES)


class GrammarError(Exception):
    pass


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, fallback: llguidance.LLMatcher | None = None) -> None:
        self.matcher, self.fallback, self.is_complete = matcher, fallback, False
        self.taken: list[int] = []
        self.mask_seconds = 0.0  # for the latest
        self.guesses: list[int] = []  # tokens that may come next, of which none forces another
        self.masks: list[np.ndarray] = []  # what may come next, and then after each guess
        self.scout: llguidance.LLMatcher | None = None  # a copy of the matcher that has taken the guesses too

    @property
    def num_taken(self) -> int:
        return len(self.taken)

    def advance(self, token: int | None) -> list[int]:
        """Take a token, or none at the start. Return the tokens that must follow, which are taken too."""
        if token is not None:
            self.matcher.consume_token(token)
            self.taken.append(token)
        forced = self.matcher.compute_ff_tokens()
        if forced:
            self.matcher.consume_tokens(forced)
        self.is_complete = self.matcher.is_stopped()
        if self.guesses[:1] == [token]:
            del self.guesses[0], self.masks[0]
        else:
            self.guesses, self.scout = [], None
            self.masks = [] if self.is_complete else [self._mask_of(self.matcher)]
        if not self.matcher.is_error():  # a matcher never raises
            self.taken += forced
            return forced
        if not self.fallback:
            raise GrammarError(self.matcher.get_error())
        self.matcher, self.fallback = self.fallback.deep_copy(), None
        self.matcher.consume_tokens(self.taken)
        return self.advance(None)

    def look_ahead(self, draft: list[int]) -> int:
        """Find a draft's masks, up to a token that is barred, forces another or is the last. Say how far that is."""
        if (kept := count_shared(self.guesses, draft)) < min(len(self.guesses), len(draft)):
            self.guesses, self.masks, self.scout = self.guesses[:kept], self.masks[: kept + 1], None
        deadline = time.perf_counter() + LOOK_AHEAD_SECONDS
        for token in draft[len(self.guesses) :]:
            if not self.masks[-1][token // 32] >> token % 32 & 1 or time.perf_counter() + self.mask_seconds > deadline:
                break
            if not (scout := self.scout):
                scout = self.matcher.deep_copy()
                scout.consume_tokens(self.guesses)
            self.scout = None
            scout.consume_token(token)
            if scout.compute_ff_tokens() or scout.is_stopped():
                break
            mask = self._mask_of(scout)
            if scout.is_error():
                break
            self.guesses, self.masks, self.scout = [*self.guesses, token], [*self.masks, mask], scout
        return min(len(self.guesses), len(draft))

    def _mask_of(self, matcher: llguidance.LLMatcher) -> np.ndarray:
        started = time.perf_counter()
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        self.mask_seconds = time.perf_counter() - started
        return mask


class Vocabulary:
    """Our tokenizer as llguidance wants it, so that the two agree on which tokens are text."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.end_tokens = [token for token in tokenizer.ids_of("eos_token") if token < size] or [0]
        self.tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, self.end_tokens[0], None
        self.tokens = [tokenizer.bytes_of(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.control_ids if token < size]
        # SentencePiece would put a space before a piece, so it is encoded after something else.
        self.lead = "\n" * tokenizer.strips_first_space
        self.num_lead = len(tokenizer.encode_text(self.lead))

    def __call__(self, piece: bytes) -> list[int]:
        tokens = self.tokenizer.encode_text(self.lead + piece.decode())[self.num_lead :]
        is_exact = self.tokenizer.control_ids.isdisjoint(tokens) and max(tokens, default=0) < len(self.tokens)
        if is_exact and b"".join(self.tokens[token] for token in tokens) == piece:
            return tokens
        return self._spell(piece)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens) if token not in self.tokenizer.control_ids}

    def _spell(self, piece: bytes) -> list[int]:
        """Longest tokens first, for text that the tokenizer would change: it may normalize, or drop a character."""
        tokens, start = [], 0
        while start < len(piece):
            ends = range(min(start + LONGEST_SPELLED, len(piece)), start, -1)
            if not (end := next((end for end in ends if piece[start:end] in self._ids), 0)):
                break
            tokens.append(self._ids[piece[start:end]])
            start = end
        return tokens


class GrammarCompiler:
    def __init__(self, folder: Folder, vocab_size: int) -> None:
        vocabulary = Vocabulary(Tokenizer(folder), vocab_size)
        self.tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary), eos_token=vocabulary.end_tokens
        )
        self.threads = ThreadPoolExecutor(MOST_COMPILING)
        self.prepare = lru_cache(CACHED)(self._prepare)

    def start(self, grammar: str, fallback: str | None = None) -> Constraint:
        return self.prepare(grammar, fallback).result()()

    def _prepare(self, grammar: str, fallback: str | None) -> Future[Callable[[], Constraint]]:
        """What it gives starts a sequence in the grammar. A request's choices share it."""

        def work() -> Callable[[], Constraint]:
            matcher, spare = self._matcher(grammar), self._matcher(fallback) if fallback else None
            return lambda: Constraint(matcher.deep_copy(), spare)

        return self.threads.submit(work)

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)


@lru_cache(CACHED)
def find_fault(grammar: str) -> str:
    """Why a grammar cannot be enforced, or an empty string. It needs no tokenizer."""
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if is_error else ""
