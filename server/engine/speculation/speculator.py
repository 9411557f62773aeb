"""Choose the drafts that are worth their rows.

A draft token is accepted only if it equals what the model draws there, so nothing here can change a reply.
"""

from ....model.batch import Capacity
from ..cost import SMOOTH_SECONDS, StepCost
from ..plan import Drafts
from ..sequence import Sequence
from .drafters import Drafter
from .lookup import Lookup

LONGEST_DRAFT = 23
HOPELESS = 0.8  # if a draft must be this likely to pay, the search for one is not worth its time
MAX_SEQUENCES = 16  # nor is it with more sequences than this
HOST_SECONDS = 200e-6  # what a step loses by not overlapping with the one before
WORTH_A_MASK = 0.5  # with a grammar each guess needs a mask, which can cost more than its row
TYPICAL_CHANCE = 0.35
LONGEST_PAUSE = 4  # in steps, if that is more than SMOOTH_SECONDS: how long a stream waits for a model's draft


class Speculator:
    def __init__(self, capacity: Capacity, overlaps: bool, cost: StepCost, model: Drafter | None = None) -> None:
        self.capacity, self.overlaps, self.cost, self.model = capacity, overlaps, cost, model
        self.lookup = Lookup()
        self.growing: Drafts = {}  # the model's, until they reach `wanted` tokens on average
        self.wanted = 0
        self.tried: list[tuple[Sequence, int, list[int]]] = []  # the model's last drafts, and where they start

    def is_worthwhile(self, num_sequences: int) -> bool:
        if self.growing:
            return True
        if not self.cost.floor or not 0 < num_sequences <= MAX_SEQUENCES:
            return False
        if self.overlaps:  # drafts need the last token on the host, so steps cannot overlap
            seconds = self.cost.seconds(num_sequences)
            return (1 + TYPICAL_CHANCE) * seconds > self.cost.seconds(2 * num_sequences) + HOST_SECONDS
        return break_even(self.cost, num_sequences, num_sequences) < HOPELESS

    def propose(self, running: list[Sequence], others_wait: bool = False) -> Drafts | None:
        """The drafts for the next step, or None if this turn went to a step of the model and there is more to draft."""
        rows = sum(len(sequence.tokens) - sequence.num_computed for sequence in running)
        drafts = self.growing or {each: [] for each in running if room_in(each) > 0}
        if not drafts or rows >= self.capacity.max_samples:
            return {}
        if (model := self.model) and not others_wait and rows == len(drafts) and not self.growing:
            self.wanted = self._best_count(model, drafts)
            self.growing = drafts if self.wanted else {}
        if model and self.growing and not others_wait and self._grow(model):
            return None
        self.tried += [(each, len(each.tokens), list(draft)) for each, draft in self.growing.items()]
        self.growing = {}
        hints, _ = self._look_up(drafts, self.cost, rows + sum(map(len, drafts.values())), model.rate if model else 1)
        return {each: whole for each, draft in drafts.items() if (whole := draft + hints.get(each, []))}

    def forget(self, sequence: Sequence) -> None:
        self.lookup.forget(sequence)
        self.growing.pop(sequence, None)
        if self.model:
            self.model.forget(sequence)

    def _grow(self, model: Drafter) -> bool:
        """Run one step of the model, and say whether to run another."""
        drafts = self.growing
        hints, _ = self._look_up(drafts, model.cost if model.cost.floor else self.cost, len(drafts), 1)
        all_grew, spare = model.extend(drafts, hints), self.capacity.max_samples // len(drafts) - 1
        is_at_end = False
        for sequence, draft in drafts.items():
            ends = [at + 1 for at, token in enumerate(draft) if token in sequence.request.end_tokens]
            most = min([room_in(sequence), spare, *ends])
            usable = sequence.usable(draft[:most])
            if len(usable) < min(most, len(draft)):
                model.note(is_right=False)  # or it would look worth trying between tokens that a grammar forces
            is_at_end |= len(usable) < len(draft) or len(draft) == most
            draft[:] = usable
        return all_grew and not is_at_end and sum(map(len, drafts.values())) < self.wanted * len(drafts)

    def _look_up(self, drafts: Drafts, cost: StepCost, rows: int, rate: float) -> tuple[Drafts, float]:
        """Find tokens to follow drafts whose own are right at `rate`, in a step that has `rows` without them.

        The likeliest are added for as long as each raises the expected tokens a second, which is returned too.
        """
        expected, guesses, hints = float(rows), [], Drafts()
        if (floor := break_even(cost, rows, rows)) < HOPELESS:
            for sequence, draft in drafts.items():
                least = max(floor, WORTH_A_MASK) if sequence.constraint else floor
                found = self.lookup.guess(sequence, draft, room_in(sequence) - len(draft), least)
                guesses += [(token, chance * rate ** len(draft), sequence) for token, chance in found]
        for token, chance, sequence in sorted(guesses, key=lambda guess: -guess[1]):
            if rows >= self.capacity.max_samples or chance < break_even(cost, rows, expected):
                break
            hints.setdefault(sequence, []).append(token)
            rows, expected = rows + 1, expected + chance
        hints = {each: each.usable(drafts[each] + hint)[len(drafts[each]) :] for each, hint in hints.items()}
        return hints, expected / cost.seconds(rows)

    def _best_count(self, model: Drafter, drafts: Drafts) -> int:
        """How many of the model's guesses for each sequence best beat lookups alone, or 0 if none do."""
        while self.tried:
            sequence, start, draft = self.tried.pop()
            model.grade(draft, sequence.tokens[start:])
        size, best = len(drafts), 0
        usual_pace = size * model.tokens / self.cost.seconds(size * model.rows)
        pace, expected = max(self._look_up(drafts, self.cost, size, 1)[1], usual_pace), float(size)
        per_token = model.cost.seconds(size * model.rows) / model.tokens
        longest_pause = max(SMOOTH_SECONDS, LONGEST_PAUSE * self.cost.seconds(size))
        for count in range(1, min(*map(room_in, drafts), self.capacity.max_samples // size - 1) + 1):
            expected += size * model.rate**count
            seconds = self.cost.seconds(size * (count + 1)) + count * per_token
            if expected / seconds > pace and seconds < longest_pause:
                best, pace = count, expected / seconds
        if not best:
            model.rest()
        return best


def break_even(cost: StepCost, rows: int, expected: float) -> float:
    """The chance at which one more row leaves the rate unchanged."""
    return expected * (cost.seconds(rows + 1) / cost.seconds(rows) - 1)


def room_in(sequence: Sequence) -> int:
    return min(LONGEST_DRAFT, sequence.max_length - len(sequence.tokens) - 1)
