"""Choose the drafts that are worth their rows.

A draft token is accepted only if it equals what the model draws there, so nothing here can change a reply.
"""

from redpoll.model.batch import Capacity
from redpoll.server.engine.cost import StepCost
from redpoll.server.engine.draft_model import DraftModel
from redpoll.server.engine.lookup import Lookup
from redpoll.server.engine.sequence import Sequence

LONGEST_DRAFT = 11
HOPELESS = 0.8  # if a draft must be this likely to pay, the search for one is not worth its time
MAX_SEQUENCES = 16  # nor is it with more sequences than this
HOST_SECONDS = 200e-6  # what a step loses by not overlapping with the one before
TYPICAL_CHANCE = 0.35

Drafts = dict[Sequence, list[int]]


class Speculator:
    def __init__(self, capacity: Capacity, overlaps: bool, cost: StepCost, model: DraftModel | None = None) -> None:
        self.capacity, self.overlaps, self.cost, self.model = capacity, overlaps, cost, model
        self.lookup = Lookup()

    def is_worthwhile(self, num_sequences: int) -> bool:
        if not self.cost.floor or not 0 < num_sequences <= MAX_SEQUENCES:
            return False
        if self.overlaps:  # drafts need the last token on the host, so steps cannot overlap
            seconds = self.cost.seconds(num_sequences)
            return (1 + TYPICAL_CHANCE) * seconds > self.cost.seconds(2 * num_sequences) + HOST_SECONDS
        return self._break_even(num_sequences, num_sequences) < HOPELESS

    def propose(self, running: list[Sequence]) -> Drafts:
        rows = sum(len(sequence.tokens) - sequence.num_computed for sequence in running)
        # With a grammar, each guess would need a mask, which can cost more than its row.
        candidates = [sequence for sequence in running if not sequence.constraint and room_in(sequence)]
        if not candidates or rows >= self.capacity.max_samples or self._break_even(rows, rows) >= HOPELESS:
            return {}
        drafts, pace = self._look_up(candidates, rows)
        if self.model:
            if count := self._best_count(self.model, candidates, rows, pace):
                return self.model.guess(candidates, count) or drafts
            self.model.rest()
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self.lookup.forget(sequence)
        if self.model:
            self.model.forget(sequence)

    def _look_up(self, candidates: list[Sequence], rows: int) -> tuple[Drafts, float]:
        """Add the likeliest guesses for as long as each raises the expected tokens a second, and return that too."""
        expected, floor = float(rows), self._break_even(rows, rows)
        guesses = [(*guess, each) for each in candidates for guess in self.lookup.guess(each, room_in(each), floor)]
        drafts: Drafts = {}
        for token, chance, sequence in sorted(guesses, key=lambda guess: -guess[1]):
            if rows == self.capacity.max_samples or chance < self._break_even(rows, expected):
                break
            drafts.setdefault(sequence, []).append(token)
            rows, expected = rows + 1, expected + chance
        return drafts, expected / self.cost.seconds(rows)

    def _best_count(self, model: DraftModel, candidates: list[Sequence], rows: int, pace: float) -> int:
        """How many of the model's guesses for each sequence best beat `pace`, or 0 if none do."""
        size, expected, best = len(candidates), float(rows), 0
        for count in range(1, min(*map(room_in, candidates), (self.capacity.max_samples - rows) // size) + 1):
            expected += size * model.rate**count
            seconds = self.cost.seconds(rows + size * count) + count * model.cost.seconds(size)
            if expected / seconds > pace:
                best, pace = count, expected / seconds
        return best

    def _break_even(self, rows: int, expected: float) -> float:
        """The chance at which one more row leaves the rate unchanged."""
        return expected * (self.cost.seconds(rows + 1) / self.cost.seconds(rows) - 1)


def room_in(sequence: Sequence) -> int:
    return min(LONGEST_DRAFT, sequence.max_length - len(sequence.tokens) - 1)
