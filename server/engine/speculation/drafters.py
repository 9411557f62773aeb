"""Guess tokens with a cheaper model. It draws with the request's own noise, so it agrees even on sampled text."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from ....model.batch import Backend
from ..cache.pool import BlockPool
from ..cost import StepCost
from ..plan import Drafts, Plan
from ..prefix import common_prefix_length
from ..sequence import Sequence

AVERAGING_WINDOW = 300  # tokens or steps
IDLE_COST_DECAY = 1 - 0.1 / AVERAGING_WINDOW  # for each step in which a drafter is passed over


class PendingDraft(NamedTuple):
    """A draft that the step being planned will add to."""

    draft_sequence: Sequence
    draft: list[int]
    hint: list[int]
    first_sample: int


class Drafter(ABC):
    """A model that guesses, with running estimates of what its guesses cost and how often they are right.

    For each real sequence it runs a draft sequence, whose tokens are the real ones and then the draft. A hint is what
    lookup expects after that. The drafter checks it in the same step, just as the served model checks a draft.
    """

    is_rough: bool
    initial_hit_rate: float

    def __init__(self, backend: Backend, vocab_size: int, pool: BlockPool) -> None:
        self.backend = backend
        self.vocab_size = vocab_size
        self.pool = pool
        self.draft_sequences: dict[Sequence, Sequence] = {}  # by the real one
        self.plan = Plan(backend.capacity.max_rows)  # of its next step. It waits for rows, but may already have copies
        self.cost = StepCost()
        self.hit_rate = self.initial_hit_rate
        # What one sequence takes and gains in one of the drafter's steps. Hints raise both.
        self.mean_rows_per_step = 1.0
        self.mean_tokens_per_step = 1.0

    def extend(self, drafts: Drafts, hints: Drafts) -> bool:
        """Run one step, which adds to each draft the part of its hint that the model agrees with, and one token more.

        Return whether every draft grew. One does not if it finds no room, or if the model has yet to catch up with it.
        """
        started = time.perf_counter()
        plan = self.plan
        pending_drafts = []
        for sequence, draft in drafts.items():
            if pending := self._add_to_plan(plan, sequence, draft, hint=hints.get(sequence, [])):
                pending_drafts.append(pending)
        if not plan.chunks:
            return False

        self.plan = Plan(plan.max_rows)
        self.pool.complete(plan)
        batch = plan.batch()
        batch.is_rough = self.is_rough
        wait_for_result = self.backend.launch(batch)
        drawn_tokens = wait_for_result().tokens.tolist()
        for pending in pending_drafts:
            self._append_drawn(pending, drawn_tokens[pending.first_sample :])
        self.cost.observe(plan.num_rows, time.perf_counter() - started)
        return len(pending_drafts) == len(drafts)

    def grade(self, draft: list[int], actual: list[int]) -> None:
        """Guesses that follow a wrong one say nothing about the model, and are not counted."""
        for guess, token in zip(draft, actual, strict=False):
            self.record_guess(is_right=guess == token)
            if guess != token:
                break

    def record_guess(self, is_right: bool) -> None:
        self.hit_rate = moving_average(self.hit_rate, 1.0 if is_right else 0.0)

    def record_idle_step(self) -> None:
        """A model that is not being tried looks slowly better, so that one bad spell does not rule it out for good."""
        self.hit_rate = moving_average(self.hit_rate, self.initial_hit_rate)
        self.cost.floor *= IDLE_COST_DECAY

    def forget(self, sequence: Sequence) -> None:
        self.draft_sequences.pop(sequence, None)

    def _add_to_plan(self, plan: Plan, sequence: Sequence, draft: list[int], hint: list[int]) -> PendingDraft | None:
        """Return None if this step will draw nothing for the sequence."""
        if plan.num_rows + len(hint) >= self.backend.capacity.max_samples:
            return None
        tokens = sequence.tokens + draft
        draft_sequence = self._draft_sequence_of(sequence)
        draft_sequence.first_guess_position = len(sequence.tokens) - 1  # whose row each new draft starts from
        if not self._prepare_cache(plan, sequence, draft_sequence, tokens, length=len(tokens) + len(hint)):
            return None
        draft_sequence.tokens = tokens
        draft_sequence.next_sample_position = len(tokens)

        spare_rows = plan.max_rows - plan.num_rows - len(hint)
        end = draft_sequence.num_computed_tokens + spare_rows
        if end < len(tokens):  # it is still catching up
            plan.add(draft_sequence, end)
            return None
        first_sample = plan.num_samples
        plan.add(draft_sequence, end=len(tokens))
        draft_sequence.tokens.pop()  # the placeholder: the token that is drawn goes to the draft
        plan.add_draft(hint)
        return PendingDraft(draft_sequence, draft, hint, first_sample)

    def _draft_sequence_of(self, sequence: Sequence) -> Sequence:
        if sequence not in self.draft_sequences:
            # It reads the real sequence's masks, and has no constraint of its own to advance.
            draft_sequence = Sequence(replace(sequence.request, bans=None), self.vocab_size)
            draft_sequence.constraint = sequence.constraint
            draft_sequence.edits_logits = sequence.edits_logits
            self.draft_sequences[sequence] = draft_sequence
        return self.draft_sequences[sequence]

    def _append_drawn(self, pending: PendingDraft, drawn_tokens: list[int]) -> None:
        num_agreed = common_prefix_length(pending.hint, drawn_tokens)
        pending.draft.extend(drawn_tokens[: num_agreed + 1])
        pending.draft_sequence.tokens += pending.hint[:num_agreed]
        pending.draft_sequence.num_computed_tokens += num_agreed
        self.mean_rows_per_step = moving_average(self.mean_rows_per_step, len(pending.hint) + 1)
        self.mean_tokens_per_step = moving_average(self.mean_tokens_per_step, num_agreed + 1)

    @abstractmethod
    def _prepare_cache(
        self, plan: Plan, sequence: Sequence, draft_sequence: Sequence, tokens: list[int], length: int
    ) -> bool:
        """Get a draft sequence ready to take on `tokens`, and return whether there was room.

        It needs blocks for `length` positions, and `num_computed_tokens` set to how many of `tokens` they already hold.
        """


class RoughModel(Drafter):
    """The served model at half the bytes. It writes ahead in the sequence's own blocks, and real steps overwrite it."""

    is_rough = True
    initial_hit_rate = 0.97

    def _prepare_cache(
        self, plan: Plan, sequence: Sequence, draft_sequence: Sequence, tokens: list[int], length: int
    ) -> bool:
        # The very same objects, so that they change with the real sequence.
        draft_sequence.block_table = sequence.block_table
        draft_sequence.window_table = sequence.window_table
        draft_sequence.states = sequence.states
        self.pool.rewind(draft_sequence, len(tokens) - 1)
        return self.pool.reserve(sequence, length)


class SmallModel(Drafter):
    """A second model. Its cache catches up only when guesses are wanted, and by one step's rows at a time."""

    is_rough = False
    initial_hit_rate = 0.8

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        pool = BlockPool(backend.capacity)
        super().__init__(backend, vocab_size, pool)
        self.num_real_tokens: dict[Sequence, int] = {}  # how many of a draft sequence's tokens are not guesses

    def forget(self, sequence: Sequence) -> None:
        self.num_real_tokens.pop(sequence, None)
        if draft_sequence := self.draft_sequences.pop(sequence, None):
            self.pool.release(draft_sequence)

    def _prepare_cache(
        self, plan: Plan, sequence: Sequence, draft_sequence: Sequence, tokens: list[int], length: int
    ) -> bool:
        if length > self.backend.capacity.max_context:
            return False
        self._roll_back_wrong_guesses(sequence, draft_sequence, tokens)
        if not draft_sequence.block_table:
            prefix = self.pool.find_prefix(draft_sequence, max_length=len(sequence.tokens) - 1)
            if not self.pool.admit(draft_sequence, prefix, plan):
                return False
        num_computed = draft_sequence.num_computed_tokens
        self.pool.publish(draft_sequence, min(num_computed, len(sequence.tokens) - 1))  # which moves its window on
        return self.pool.reserve(draft_sequence, min(length, num_computed + plan.max_rows))

    def _roll_back_wrong_guesses(self, sequence: Sequence, draft_sequence: Sequence, tokens: list[int]) -> None:
        num_real = self.num_real_tokens.get(sequence, 0)  # these need no comparing
        num_unchanged = num_real + common_prefix_length(draft_sequence.tokens[num_real:], tokens[num_real:])
        last_position = len(tokens) - 1  # its row is always computed, for its logits
        self.pool.rewind(draft_sequence, min(draft_sequence.num_computed_tokens, num_unchanged, last_position))
        draft_sequence.tokens = tokens
        self.num_real_tokens[sequence] = len(sequence.tokens)


def choose_drafter(served: Backend, small: Backend | None, vocab_size: int, served_pool: BlockPool) -> Drafter | None:
    if small:
        return SmallModel(small, vocab_size)
    if served.capacity.has_rough_steps:
        return RoughModel(served, vocab_size, served_pool)
    return None


def moving_average(mean: float, latest: float) -> float:
    return mean + (latest - mean) / AVERAGING_WINDOW
