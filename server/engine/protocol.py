"""What goes into the engine and what comes out. Requests are validated before they get here."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Finish = Literal["stop", "length", "error", "bad_grammar", "shutdown"]


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are drawn. The defaults leave the model's distribution as it is."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None asks for no logprobs at all


@dataclass(frozen=True)
class Bans:
    """What a model's generation config rules out. A grammar takes its place."""

    sequences: tuple[tuple[int, ...], ...] = ()  # runs of tokens that may never be completed
    at_start: tuple[int, ...] = ()  # tokens that may not be the first one drawn
    forced_first: int | None = None  # a token that every reply starts with
    repeated_ngram_size: int = 0  # no run of this many tokens may come twice; 0 for no such rule
    min_tokens: int = 0


@dataclass(frozen=True)
class ReasoningBudget:
    """If a reply's thoughts are still open after `max_tokens`, they are closed for it. It needs a grammar."""

    max_tokens: int
    opener: bytes  # what a reply with thoughts starts with; empty if the prompt has opened them
    closer: bytes
    closing_tokens: list[int]  # that spell the closer


@dataclass(frozen=True)
class Request:
    """One choice for one prompt."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    model: int = 0  # its index among those served
    num_input: int = 0  # how many of the prompt's first tokens go to the model's encoder
    group: int | None = None  # shared by the choices of one API request
    tenant: int = 0  # requests share a cache, and guesses, only within one
    choice: int = 0  # varies the noise between choices that share a seed
    end_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # before which no end token may come
    score_prompt: bool = False  # whether the prompt's own logprobs are wanted
    grammar: str | None = None  # in llguidance's dialect of Lark
    fallback_grammar: str | None = None  # allows all that `grammar` does, and takes over if that proves too complex
    reasoning_budget: ReasoningBudget | None = None
    bans: Bans | None = None
    prediction: list[int] = field(default_factory=list)  # what the reply is likely to contain


class Score(NamedTuple):
    """One token's logprob, and the likeliest tokens in its place.

    It is packed because a reply can hold millions, which as objects would be slow to send, to collect and to free.
    """

    packed: bytes  # float64s: the token's logprob, then the likeliest tokens, then theirs

    @staticmethod
    def of(logprob: float, top_tokens: list[int], top_logprobs: list[float]) -> "Score":
        return Score(array("d", [logprob, *top_tokens, *top_logprobs]).tobytes())

    @property
    def logprob(self) -> float:
        return array("d", self.packed)[0]

    @property
    def top(self) -> list[tuple[int, float]]:
        """Each of the likeliest tokens, with its logprob."""
        numbers = array("d", self.packed)[1:]
        num_top = len(numbers) // 2
        tokens = map(int, numbers[:num_top])
        logprobs = numbers[num_top:]
        return list(zip(tokens, logprobs, strict=True))


class PromptReport(NamedTuple):
    """What became of a request's prompt."""

    num_cached: int  # tokens that were found in the cache
    queued_seconds: float
    packed_scores: list[bytes]  # from the second token on, if asked for
    vector: bytes = b""  # float32s, from a model with no decoder

    @property
    def scores(self) -> list[Score]:
        return list(map(Score, self.packed_scores))


class Update(NamedTuple):
    """One token of one request. Only a last update can lack a token; the first has the prompt's report."""

    id: int
    token: int | None = None
    score: Score | None = None
    finish: Finish | None = None
    prompt: PromptReport | None = None

    def __reduce__(self) -> tuple[type["Update"], tuple[object, ...]]:
        """One is pickled for every token, and a named tuple's default way of doing that is slower."""
        return Update, self[:]
