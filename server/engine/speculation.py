"""Choose the drafts that are worth their rows.

A draft token is accepted only if it equals what the model draws there, so nothing here can change a reply.
"""

import math

from redpoll.model.batch import Capacity
from redpoll.server.engine.lookup import Lookup
from redpoll.server.engine.sequence import Sequence

LONGEST_DRAFT = 11
HOPELESS = 0.8  # if a draft must be this likely to pay, the search for one is not worth its time
MAX_SEQUENCES = 16  # nor is it with more sequences than this
HOST_SECONDS = 200e-6  # what a step loses by not overlapping with the one before
TYPICAL_CHANCE = 0.35


class StepCost:
    """A step's seconds by its rows: flat while it waits for memory, proportional once it waits for arithmetic."""

    KNEE = 2.5

    def __init__(self) -> None:
        self.floor, self.per_row = 0.0, 0.0

    def seconds(self, rows: int) -> float:
        return (self.floor**self.KNEE + (self.per_row * rows) ** self.KNEE) ** (1 / self.KNEE)

    def observe(self, rows: int, seconds: float) -> None:
        if not self.floor:
            self.floor = self.per_row = seconds / (rows + 6)
            self.floor *= 6
        predicted = self.seconds(rows)
        # Each term takes the error in proportion to its share, and a stall counts for little.
        error, share = 0.1 * min(math.log(seconds / predicted), 0.5), (self.floor / predicted) ** self.KNEE
        self.floor *= math.exp(error * share)
        self.per_row *= math.exp(error * (1 - share))


class Speculator:
    def __init__(self, capacity: Capacity, overlaps: bool) -> None:
        self.capacity, self.overlaps = capacity, overlaps
        self.cost, self.lookup = StepCost(), Lookup()

    def is_worthwhile(self, num_sequences: int) -> bool:
        if not self.cost.floor or not 0 < num_sequences <= MAX_SEQUENCES:
            return False
        if self.overlaps:  # drafts need the last token on the host, so steps cannot overlap
            seconds = self.cost.seconds(num_sequences)
            return (1 + TYPICAL_CHANCE) * seconds > self.cost.seconds(2 * num_sequences) + HOST_SECONDS
        return self._break_even(num_sequences, num_sequences) < HOPELESS

    def propose(self, running: list[Sequence]) -> dict[Sequence, list[int]]:
        """Add the likeliest guesses for as long as each raises the expected tokens a second."""
        rows = sum(len(sequence.tokens) - sequence.num_computed for sequence in running)
        most_rows, expected = self.capacity.max_samples, float(rows)
        if rows >= most_rows or (floor := self._break_even(rows, expected)) >= HOPELESS:
            return {}
        guesses = []
        for sequence in running:
            if sequence.constraint:  # each guess would need a mask, which can cost more than its row
                continue
            most = min(LONGEST_DRAFT, sequence.max_length - len(sequence.tokens) - 1)
            guesses += [(chance, token, sequence) for token, chance in self.lookup.guess(sequence, most, floor)]
        drafts: dict[Sequence, list[int]] = {}
        for chance, token, sequence in sorted(guesses, key=lambda guess: -guess[0]):
            if rows == most_rows or chance < self._break_even(rows, expected):
                break
            drafts.setdefault(sequence, []).append(token)
            rows, expected = rows + 1, expected + chance
        return drafts

    def _break_even(self, rows: int, expected: float) -> float:
        """The chance at which one more row leaves the rate unchanged."""
        return expected * (self.cost.seconds(rows + 1) / self.cost.seconds(rows) - 1)
