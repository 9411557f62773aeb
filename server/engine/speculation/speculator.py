"""Choose the drafts that are worth their rows.

A draft has two parts, of which either may be empty: a drafter's guesses, and then a hint, which is lookup's guesses.
Each guess takes a row in the next step, and is added only if that raises the expected tokens a second.

A draft token is accepted only if it equals what the model draws there, so nothing here can change a reply.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ....model.batch import Capacity
from ..cost import SMOOTH_SECONDS, StepCost
from ..plan import Drafts
from ..sequence import Sequence
from .drafters import Drafter
from .lookup import Guess, Lookup

MAX_DRAFT_LENGTH = 23
MAX_BREAK_EVEN_CHANCE = 0.8  # if a guess must be this likely to pay, the search for one is not worth its time
MAX_SEQUENCES = 16  # nor is it with more sequences than this
MIN_CONSTRAINED_CHANCE = 0.5  # under a grammar each guess needs a mask, which can cost more than its row
TYPICAL_CHANCE = 0.35  # that a guess is right
OVERLAP_GAIN_SECONDS = 200e-6  # what a step loses by not overlapping with the one before
MAX_PAUSE_STEPS = 4  # how long a stream may wait for a drafter, if that is more than SMOOTH_SECONDS


class UngradedDraft(NamedTuple):
    sequence: Sequence
    start: int  # the position of its first token
    tokens: list[int]


@dataclass(slots=True)
class LookupResult:
    hints: Drafts
    tokens_per_second: float  # expected of the step, with the hints


class Speculator:
    def __init__(self, capacity: Capacity, overlaps: bool, cost: StepCost, drafter: Drafter | None = None) -> None:
        """`cost` is that of the served model's steps, which the engine keeps up to date."""
        self.capacity = capacity
        self.overlaps = overlaps
        self.cost = cost
        self.drafter = drafter
        self.lookup = Lookup()
        self.growing: Drafts = {}  # the drafter adds to these until their mean length is `target_length`
        self.target_length = 0
        self.ungraded: list[UngradedDraft] = []

    def is_worthwhile(self, num_sequences: int) -> bool:
        """A quick test of whether `propose` is likely to earn its time."""
        if self.growing:
            return True
        if not self.cost.floor or not 0 < num_sequences <= MAX_SEQUENCES:
            return False
        if self.overlaps:  # drafts need the last token on the host, so steps could no longer overlap
            plain_seconds = self.cost.seconds(num_sequences)
            seconds_with_a_guess_each = self.cost.seconds(2 * num_sequences) + OVERLAP_GAIN_SECONDS
            return seconds_with_a_guess_each < (1 + TYPICAL_CHANCE) * plain_seconds
        return break_even_chance(self.cost, num_sequences, expected_tokens=num_sequences) < MAX_BREAK_EVEN_CHANCE

    def propose(self, running: list[Sequence], others_wait: bool = False) -> Drafts | None:
        """The drafts for the next step, or None if this turn went to a step of the drafter and it wants another.

        The drafter takes one step a turn, so that a request which arrives meanwhile cuts it short.
        """
        num_rows = sum(len(sequence.tokens) - sequence.num_computed_tokens for sequence in running)
        drafts = self.growing or {sequence: [] for sequence in running if max_draft_length(sequence) > 0}
        if not drafts or num_rows >= self.capacity.max_samples:
            return {}

        if self.drafter and not others_wait:
            all_are_decoding = num_rows == len(drafts)
            if all_are_decoding and not self.growing:
                self._start_growing(self.drafter, drafts)
            if self.growing and self._grow(self.drafter):
                return None
        self._stop_growing()

        num_rows += total_length(drafts)
        hit_rate = self.drafter.hit_rate if self.drafter else 1.0
        for sequence, hint in self._look_up(drafts, self.cost, num_rows, hit_rate).hints.items():
            drafts[sequence] += hint
        return {sequence: draft for sequence, draft in drafts.items() if draft}

    def forget(self, sequence: Sequence) -> None:
        self.lookup.forget(sequence)
        self.growing.pop(sequence, None)
        if self.drafter:
            self.drafter.forget(sequence)

    # The drafter's part of a draft

    def _start_growing(self, drafter: Drafter, drafts: Drafts) -> None:
        """Set the drafter to work on empty drafts, if it looks worth its time."""
        while self.ungraded:
            earlier = self.ungraded.pop()
            drafter.grade(earlier.tokens, actual=earlier.sequence.tokens[earlier.start :])
        self.target_length = self._best_length(drafter, drafts)
        if self.target_length:
            self.growing = drafts
        else:
            drafter.record_idle_step()

    def _best_length(self, drafter: Drafter, drafts: Drafts) -> int:
        """How many of the drafter's guesses for each sequence best beat lookup alone, or 0 if none do."""
        num_sequences = len(drafts)
        # Hints would speed the served model's steps just as they have sped the drafter's.
        mean_rows_per_step = num_sequences * drafter.mean_rows_per_step
        mean_tokens_per_step = num_sequences * drafter.mean_tokens_per_step
        usual_lookup_speed = mean_tokens_per_step / self.cost.seconds(mean_rows_per_step)
        present_lookup_speed = self._look_up(drafts, self.cost, num_sequences).tokens_per_second

        seconds_per_guess = drafter.cost.seconds(mean_rows_per_step) / drafter.mean_tokens_per_step
        max_pause = max(SMOOTH_SECONDS, MAX_PAUSE_STEPS * self.cost.seconds(num_sequences))
        max_length = min(self._spare_samples_each(num_sequences), *map(max_draft_length, drafts))

        best_length = 0
        best_speed = max(present_lookup_speed, usual_lookup_speed)  # tokens a second
        expected_tokens = float(num_sequences)
        for length in range(1, max_length + 1):
            expected_tokens += num_sequences * drafter.hit_rate**length
            seconds = self.cost.seconds(num_sequences * (length + 1)) + length * seconds_per_guess
            speed = expected_tokens / seconds
            if speed > best_speed and seconds < max_pause:
                best_length = length
                best_speed = speed
        return best_length

    def _grow(self, drafter: Drafter) -> bool:
        """Run one step of the drafter, and return whether to run another."""
        drafts = self.growing
        cost = drafter.cost if drafter.cost.floor else self.cost  # until one of its own steps has been timed
        hints = self._look_up(drafts, cost, num_rows=len(drafts)).hints
        all_grew = drafter.extend(drafts, hints)
        can_grow = [self._trim(drafter, sequence, draft) for sequence, draft in drafts.items()]
        return all_grew and all(can_grow) and total_length(drafts) < self.target_length * len(drafts)

    def _trim(self, drafter: Drafter, sequence: Sequence, draft: list[int]) -> bool:
        """Cut a growing draft down to what a step can check, and return whether it could still be longer."""
        max_length = min(max_draft_length(sequence), self._spare_samples_each(len(self.growing)))
        for length, token in enumerate(draft, start=1):
            if token in sequence.request.end_tokens:
                max_length = min(max_length, length)
        del draft[max_length:]

        num_checkable = len(sequence.checkable_part(draft))
        if num_checkable < len(draft):
            del draft[num_checkable:]
            drafter.record_guess(is_right=False)  # or it would look worth trying between tokens that a grammar forces
            return False
        return len(draft) < max_length

    def _stop_growing(self) -> None:
        for sequence, draft in self.growing.items():
            self.ungraded.append(UngradedDraft(sequence, start=len(sequence.tokens), tokens=list(draft)))
        self.growing = {}

    def _spare_samples_each(self, num_sequences: int) -> int:
        """An equal share of a step's samples, less the one that a sequence needs anyway."""
        return self.capacity.max_samples // num_sequences - 1

    # Lookup's part

    def _look_up(self, drafts: Drafts, cost: StepCost, num_rows: int, draft_hit_rate: float = 1.0) -> LookupResult:
        """Find hints to follow the drafts, for a step that has `num_rows` without them.

        The likeliest guesses are added first, for as long as each raises the expected tokens a second.
        """
        expected_tokens = float(num_rows)
        min_chance = break_even_chance(cost, num_rows, expected_tokens)
        guesses = self._gather_guesses(drafts, draft_hit_rate, min_chance) if min_chance < MAX_BREAK_EVEN_CHANCE else []
        guesses.sort(key=attrgetter("chance"), reverse=True)  # it is stable, so each sequence's stay in order

        hints: Drafts = {}
        for guess in guesses:
            if num_rows >= self.capacity.max_samples:
                break
            if guess.chance < break_even_chance(cost, num_rows, expected_tokens):
                break
            hints.setdefault(guess.sequence, []).append(guess.token)
            num_rows += 1
            expected_tokens += guess.chance

        for sequence, hint in hints.items():
            draft = drafts[sequence]
            hints[sequence] = sequence.checkable_part(draft + hint)[len(draft) :]
        return LookupResult(hints, tokens_per_second=expected_tokens / cost.seconds(num_rows))

    def _gather_guesses(self, drafts: Drafts, draft_hit_rate: float, min_chance: float) -> list[Guess]:
        guesses = []
        for sequence, draft in drafts.items():
            found = self.lookup.guess(
                sequence,
                draft,
                max_tokens=max_draft_length(sequence) - len(draft),
                min_chance=max(min_chance, MIN_CONSTRAINED_CHANCE) if sequence.constraint else min_chance,
            )
            chance_of_whole_draft = draft_hit_rate ** len(draft)
            for guess in found:
                guess.chance *= chance_of_whole_draft
            guesses += found
        return guesses


def break_even_chance(cost: StepCost, num_rows: int, expected_tokens: float) -> float:
    """How likely a guess must be for its row to leave a step's tokens a second unchanged."""
    slowdown = cost.seconds(num_rows + 1) / cost.seconds(num_rows)
    return expected_tokens * (slowdown - 1)


def max_draft_length(sequence: Sequence) -> int:
    """A step draws one token more than its draft has, and that one too must fit."""
    return min(MAX_DRAFT_LENGTH, sequence.max_length - len(sequence.tokens) - 1)


def total_length(drafts: Drafts) -> int:
    return sum(map(len, drafts.values()))
