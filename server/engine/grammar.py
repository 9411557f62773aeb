"""Grammars, compiled by llguidance, and one sequence's place in one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path

import llguidance
import numpy as np

from redpoll.model.tokenizer import Tokenizer
from redpoll.server.engine.blocks import count_shared

LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the user's schema and text
CACHED = 64
STACK_BYTES = 64 << 20


@cache
def compiling_threads() -> ThreadPoolExecutor:
    """llguidance recurses through a schema, and overflowing a stack would kill the process.

    The API's limit on the objects in a schema keeps it well within these threads' stacks.
    """
    pool, started = ThreadPoolExecutor(2), threading.Barrier(3)
    threading.stack_size(STACK_BYTES)
    for _ in range(2):
        pool.submit(started.wait)
    threading.stack_size(0)
    started.wait()
    return pool


class GrammarError(Exception):
    pass


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self.matcher, self.num_taken, self.is_complete = matcher, 0, False
        self.guesses: list[int] = []  # tokens that may come next, of which none forces another
        self.masks: list[np.ndarray] = []  # what may come next, and then after each guess
        self.scout: llguidance.LLMatcher | None = None  # a copy of the matcher that has taken the guesses too

    def advance(self, token: int | None) -> list[int]:
        """Take a token, or none at the start. Return the tokens that must follow, which are taken too."""
        if token is not None:
            self.matcher.consume_token(token)
        forced = self.matcher.compute_ff_tokens()
        if forced:
            self.matcher.consume_tokens(forced)
        self.num_taken += len(forced) + (token is not None)
        self.is_complete = self.matcher.is_stopped()
        if self.guesses[:1] == [token]:
            del self.guesses[0], self.masks[0]
        else:
            self.guesses, self.scout = [], None
            self.masks = [] if self.is_complete else [read_mask(self.matcher)]
        if self.matcher.is_error():  # a matcher never raises
            raise GrammarError(self.matcher.get_error())
        return forced

    def look_ahead(self, draft: list[int]) -> int:
        """Find a draft's masks, up to a token that is barred, forces another or is the last. Say how far that is."""
        if (kept := count_shared(self.guesses, draft)) < min(len(self.guesses), len(draft)):
            self.guesses, self.masks, self.scout = self.guesses[:kept], self.masks[: kept + 1], None
        for token in draft[len(self.guesses) :]:
            if not self.masks[-1][token // 32] >> token % 32 & 1:
                break
            if not (scout := self.scout):
                scout = self.matcher.deep_copy()
                scout.consume_tokens(self.guesses)
            self.scout = None
            scout.consume_token(token)
            if scout.compute_ff_tokens() or scout.is_stopped():
                break
            mask = read_mask(scout)
            if scout.is_error():
                break
            self.guesses, self.masks, self.scout = [*self.guesses, token], [*self.masks, mask], scout
        return min(len(self.guesses), len(draft))


def read_mask(matcher: llguidance.LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.int32)


class Vocabulary:
    """Our tokenizer as llguidance wants it, so that the two agree on which tokens are text."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.end_tokens = [token for token in tokenizer.ids_of("eos_token") if token < size] or [0]
        self.tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, self.end_tokens[0], None
        self.tokens = [tokenizer.bytes_of(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.control_ids if token < size]
        self.lead = tokenizer.encode("\n")

    def __call__(self, piece: bytes) -> list[int]:
        text = self.tokenizer.quote(piece.decode())
        if not self.tokenizer.strips_first_space:
            return self.tokenizer.encode(text)
        return self.tokenizer.encode("\n" + text)[len(self.lead) :]  # mid-text, so with no space put before it


class GrammarCompiler:
    """Safe to call from several threads. It reads the tokenizer only when first needed."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder, self.vocab_size = folder, vocab_size
        self.lock = threading.Lock()
        self.tokenizer: llguidance.LLTokenizer | None = None
        self.compile = lru_cache(CACHED)(self._compile)

    def start(self, grammar: str) -> Constraint:
        return Constraint(self.compile(grammar).deep_copy())

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        with self.lock:
            if self.tokenizer is None:
                vocabulary = Vocabulary(Tokenizer(self.folder), self.vocab_size)
                wrapper = llguidance.TokenizerWrapper(vocabulary)
                self.tokenizer = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.end_tokens)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher


@lru_cache(CACHED)
def find_fault(grammar: str) -> str:
    """Why a grammar cannot be enforced, or an empty string. It needs no tokenizer."""
    validate = llguidance.LLMatcher.validate_grammar_with_warnings
    is_error, messages = compiling_threads().submit(validate, grammar, limits=LIMITS).result()
    return messages[0] if is_error else ""
