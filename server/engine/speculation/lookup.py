"""Guess a sequence's next tokens from what followed its last few tokens before.

There are three sources to look in: the sequence itself, its request's prediction, and its tenant's recent replies.
Token ids are kept as the characters of a string, so that a search is `str.rfind` and needs no index.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..sequence import Sequence

MAX_MATCH_LENGTH = 8  # a longer match is no more telling
SEARCH_WINDOW = 16_384  # tokens: how far back a search looks
AVERAGING_WINDOW = 200  # guesses
PRIOR_WEIGHT = 4  # guesses that a hit rate's first estimate counts for
PROMPT_TOKENS_IN_HISTORY = 2  # kept before a reply, so that its first tokens can be found too

Source = Literal["sequence", "prediction", "history"]


@dataclass(slots=True)
class HitRate:
    """How often guesses of one kind have been right."""

    rate: float
    weight: int = PRIOR_WEIGHT

    def record(self, is_right: bool) -> None:
        self.weight = min(self.weight + 1, AVERAGING_WINDOW)
        outcome = 1.0 if is_right else 0.0
        self.rate += (outcome - self.rate) / self.weight


@dataclass(slots=True)
class Match:
    source: Source
    length: int
    following: str  # what came after it there


@dataclass(slots=True)
class Guess:
    sequence: Sequence
    token: int
    chance: float  # that it is right, and the guesses before it too


@dataclass
class SequenceState:
    prediction: str
    text: str = ""
    # The last guesses, which wait to be graded: where they start, what they were, and the rate that each counts for.
    guessed_at: int = 0
    guessed_text: str = ""
    guessed_rates: list[HitRate] = field(default_factory=list)


class Lookup:
    def __init__(self) -> None:
        self.states: dict[Sequence, SequenceState] = {}
        self.history: defaultdict[int, str] = defaultdict(str)  # recent replies, by tenant
        self.hit_rates: dict[Source, list[HitRate]] = {  # by source, then by the length of the match
            source: [HitRate(prior_hit_rate(length)) for length in range(MAX_MATCH_LENGTH + 1)]
            for source in get_args(Source)
        }

    def guess(self, sequence: Sequence, draft: list[int], max_tokens: int, min_chance: float) -> list[Guess]:
        """The tokens that may follow a sequence and its draft, for as long as they are likely enough."""
        state = self._updated_state(sequence)
        text = state.text + as_text(draft)
        self._grade_last_guesses(state, text)
        match = self._best_match(text, state.prediction, self.history[sequence.request.tenant], max_tokens)
        if match is None:
            return []

        state.guessed_text = match.following
        hit_rates = self.hit_rates[match.source]
        match_length = match.length
        guesses = []
        chance = 1.0
        for character in match.following:
            hit_rate = hit_rates[match_length]
            state.guessed_rates.append(hit_rate)  # even if it is too unlikely to be tried, so that its rate can recover
            chance *= hit_rate.rate
            if chance < min_chance:
                break
            guesses.append(Guess(sequence, ord(character), chance))
            if match_length < MAX_MATCH_LENGTH:
                match_length += 1  # if this guess is right, it joins the match
        return guesses

    def forget(self, sequence: Sequence) -> None:
        """If any guess was sought for the sequence, its reply joins its tenant's history."""
        if self.states.pop(sequence, None) is None:
            return
        start = max(sequence.num_prompt_tokens - PROMPT_TOKENS_IN_HISTORY, 0)
        reply = as_text([token for token in sequence.tokens[start:] if token >= 0])
        tenant = sequence.request.tenant
        self.history[tenant] = (self.history[tenant] + reply)[-SEARCH_WINDOW:]

    def _updated_state(self, sequence: Sequence) -> SequenceState:
        if sequence not in self.states:
            self.states[sequence] = SequenceState(prediction=as_text(sequence.request.prediction))
        state = self.states[sequence]
        state.text += as_text(sequence.tokens[len(state.text) :])
        return state

    def _grade_last_guesses(self, state: SequenceState, text: str) -> None:
        actual_text = text[state.guessed_at :]
        for actual, guessed, hit_rate in zip(actual_text, state.guessed_text, state.guessed_rates, strict=False):
            hit_rate.record(is_right=actual == guessed)
            if actual != guessed:
                break
        state.guessed_at = len(text)
        state.guessed_rates = []

    def _best_match(self, text: str, prediction: str, history: str, max_tokens: int) -> Match | None:
        """Of each source's longest match, the one whose kind has been right most often."""
        sources: dict[Source, str] = {"sequence": text, "prediction": prediction, "history": history}
        best = None
        best_rate = -1.0
        for source, source_text in sources.items():
            end, length = find_match(text, source_text)
            rate = self.hit_rates[source][length].rate
            if length > 0 and rate > best_rate:
                best = Match(source, length, following=source_text[end : end + max_tokens])
                best_rate = rate
        if best and best.source == "sequence":  # what follows may run into the sequence's own end, as a loop does
            best.following = (best.following * max_tokens)[:max_tokens]
        return best


def prior_hit_rate(match_length: int) -> float:
    """It rises from 0.3 for a match of one token to about 0.7 for the longest."""
    return (match_length + 0.5) / (match_length + 4)


def as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


def find_match(text: str, source: str) -> tuple[int, int]:
    """Find the longest suffix of `text` in `source`, the latest if several. Return the index after it and its length.

    Both are 0 if there is none.
    """
    window_start = max(len(source) - SEARCH_WINDOW, 0)
    window_end = max(len(source) - 1, 0)  # something must follow the match
    match_end = 0
    match_length = 0
    for length in range(1, min(MAX_MATCH_LENGTH, len(text)) + 1):
        start = source.rfind(text[-length:], window_start, window_end)
        if start < 0:
            break
        match_end = start + length
        match_length = length
        window_end = match_end  # a longer suffix cannot end any later
    return match_end, match_length
