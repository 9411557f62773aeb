"""Guess a sequence's next tokens from what followed its last few tokens before.

Token ids are kept as the characters of a string, so that a search is `str.rfind` and needs no index.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ..sequence import Sequence

LONGEST = 8  # a longer match is no more telling
SEARCHED = 16_384  # how far back a search looks
SOURCES = OWN, PREDICTION, HISTORY = range(3)
MEMORY = 200  # guesses over which a hit rate is averaged


@dataclass
class Notes:
    """What is kept about one sequence."""

    text: str = ""
    prediction: str = ""
    guesses: list[tuple[str, int, int]] = field(default_factory=list)  # token, source, match length
    guessed_at: int = 0


class Lookup:
    def __init__(self) -> None:
        self.history: defaultdict[int, str] = defaultdict(str)  # recent replies, by tenant
        self.notes: dict[Sequence, Notes] = {}
        # How often a guess was right, by its source and the length of its match, and over how many tries.
        self.rates = [[(length + 0.5) / (length + 4) for length in range(LONGEST + 1)] for _ in SOURCES]
        self.tries = [[4] * (LONGEST + 1) for _ in SOURCES]

    def guess(self, sequence: Sequence, draft: list[int], most: int, floor: float) -> list[tuple[int, float]]:
        """Up to `most` tokens to follow a draft, each with the chance that all so far are right, down to `floor`."""
        notes, text = self._catch_up(sequence, draft)
        texts = text, notes.prediction, self.history[sequence.request.tenant]
        matches = [(source, *find_match(text, texts[source])) for source in SOURCES]
        if not (matches := [match for match in matches if match[2]]):
            return []
        source, start, length = max(matches, key=lambda match: self.rates[match[0]][match[2]])
        following = texts[source][start : start + most]
        if source == OWN:  # a match that runs into the end is a loop
            following = (following * most)[:most]
        guesses, chance = [], 1.0
        for token in following:
            # Noted even if it is too unlikely to be tried, so that its rate can recover.
            notes.guesses.append((token, source, length))
            if (chance := chance * self.rates[source][length]) < floor:
                break
            guesses.append((ord(token), chance))
            length = min(length + 1, LONGEST)
        return guesses

    def forget(self, sequence: Sequence) -> None:
        if self.notes.pop(sequence, None):
            tenant = sequence.request.tenant
            reply = spell([token for token in sequence.tokens[max(sequence.num_prompt - 2, 0) :] if token >= 0])
            self.history[tenant] = (self.history[tenant] + reply)[-SEARCHED:]

    def _catch_up(self, sequence: Sequence, draft: list[int]) -> tuple[Notes, str]:
        if sequence not in self.notes:
            self.notes[sequence] = Notes(prediction=spell(sequence.request.prediction))
        notes = self.notes[sequence]
        notes.text += spell(sequence.tokens[len(notes.text) :])
        text = notes.text + spell(draft)
        for token, (guess, source, length) in zip(text[notes.guessed_at :], notes.guesses, strict=False):
            self.tries[source][length] = tries = min(self.tries[source][length] + 1, MEMORY)
            self.rates[source][length] += ((token == guess) - self.rates[source][length]) / tries
            if token != guess:
                break
        notes.guesses, notes.guessed_at = [], len(text)
        return notes, text


def spell(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


def find_match(text: str, source: str) -> tuple[int, int]:
    """Find the longest end of `text` in `source`, the latest if several. Return the index after it and its length."""
    end, length, limit = 0, 0, len(source) - 1
    while length < min(LONGEST, len(text)):
        at = source.rfind(text[-length - 1 :], max(len(source) - SEARCHED, 0), max(limit, 0))
        if at < 0:
            break
        length += 1
        end = limit = at + length
    return end, length
