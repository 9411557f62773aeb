"""Check and compile grammars, with llguidance."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import llguidance

from ...model.tokenizer.tokenizer import Tokenizer
from .grammar_constraint import GrammarConstraint
from .grammar_vocabulary import Vocabulary

PARSER_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the user's schema and text
NUM_CACHED_GRAMMARS = 64
MAX_COMPILING = 512  # each has a thread, so that a slow one holds up no other
STACK_BYTES = 64 << 20


def use_deep_stacks() -> None:
    """Give a large stack to every thread that starts from now on.

    llguidance recurses through a schema, and an overflow would kill the process. The API's limit on the objects in a
    schema keeps it well within this size.
    """
    threading.stack_size(STACK_BYTES)


@lru_cache(NUM_CACHED_GRAMMARS)
def find_fault(grammar: str) -> str:
    """Why a grammar cannot be enforced, or an empty string. It needs no tokenizer."""
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=PARSER_LIMITS)
    return messages[0] if is_error else ""


@dataclass(frozen=True)
class CompiledGrammar:
    """Matchers that stay at the start of their grammars, so that any number of sequences can share them."""

    matcher: llguidance.LLMatcher
    fallback: llguidance.LLMatcher | None

    def start(self) -> GrammarConstraint:
        return GrammarConstraint(self.matcher.deep_copy(), self.fallback)


class GrammarCompiler:
    """Compiles grammars for one model's tokenizer, on side threads, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer, vocab_size)
        self.token_bytes = vocabulary.tokens
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self.tokenizer = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.end_tokens)
        self.threads = ThreadPoolExecutor(MAX_COMPILING)
        self.compile = lru_cache(NUM_CACHED_GRAMMARS)(self._compile_on_thread)

    def start(self, grammar: str, fallback: str | None = None) -> GrammarConstraint:
        """Wait for a grammar to compile, and start a sequence in it."""
        return self.compile(grammar, fallback).result().start()

    def _compile_on_thread(self, grammar: str, fallback: str | None) -> Future[CompiledGrammar]:
        return self.threads.submit(self._compile_now, grammar, fallback)

    def _compile_now(self, grammar: str, fallback: str | None) -> CompiledGrammar:
        return CompiledGrammar(
            matcher=self._matcher_for(grammar),
            fallback=self._matcher_for(fallback) if fallback else None,
        )

    def _matcher_for(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
