"""Guess tokens with a cheaper model. It draws with the request's own noise, so it agrees even on sampled text."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace

from ....model.batch import Backend
from ..blocks import BlockPool, count_shared
from ..cost import StepCost
from ..plan import Drafts, Plan
from ..sequence import Sequence

MEMORY = 300  # tokens or steps over which a figure is averaged


class Drafter(ABC):
    """Each sequence has a shadow, whose tokens are its own and then its draft."""

    is_rough: bool
    hopeful: float  # the hit rate that is assumed at first

    def __init__(self, backend: Backend, vocab_size: int, pool: BlockPool) -> None:
        self.backend, self.vocab_size, self.pool = backend, vocab_size, pool
        self.shadows: dict[Sequence, Sequence] = {}
        self.cost, self.rate = StepCost(), self.hopeful
        self.rows = self.tokens = 1.0  # that one sequence takes and gains in a step

    def extend(self, drafts: Drafts, hints: Drafts) -> bool:
        """In one step, add a token to each draft, after any hints that the model agrees with. Say if every one grew."""
        started, capacity, ready = time.perf_counter(), self.backend.capacity, []
        plan = Plan(capacity.max_rows)
        for sequence, draft in drafts.items():
            shadow = self.shadows.get(sequence) or Sequence(replace(sequence.request, bans=None), self.vocab_size)
            hint, tokens = hints.get(sequence, []), sequence.tokens + draft
            is_full = len(plan.tokens) + len(hint) >= capacity.max_samples
            if is_full or not self._place(sequence, shadow, tokens, len(tokens) + len(hint), plan):
                continue
            shadow.constraint, shadow.edits_logits = sequence.constraint, sequence.edits_logits
            self.shadows[sequence], shadow.tokens, shadow.next_scored = shadow, tokens, len(tokens)
            plan.add(shadow, min(len(tokens), shadow.num_computed + plan.max_rows - len(plan.tokens) - len(hint)))
            if shadow.tokens[-1] < 0:  # it has caught up, and draws
                shadow.tokens.pop()
                ready.append((shadow, draft, hint, len(plan.targets) - 1))
                plan.add_draft(shadow, hint)
        if not plan.chunks:
            return False
        batch = plan.batch()
        batch.is_rough = self.is_rough
        drawn = self.backend.launch(batch)().tokens.tolist()
        for shadow, draft, hint, sample in ready:
            agreed = count_shared(hint, drawn[sample:])
            draft += drawn[sample : sample + agreed + 1]
            shadow.tokens += hint[:agreed]
            shadow.num_computed += agreed
            self.rows += (len(hint) + 1 - self.rows) / MEMORY
            self.tokens += (agreed + 1 - self.tokens) / MEMORY
        self.cost.observe(len(plan.tokens), time.perf_counter() - started)
        return len(ready) == len(drafts)

    def grade(self, draft: list[int], truth: list[int]) -> None:
        for guess, token in zip(draft, truth, strict=False):
            self.note(is_right=guess == token)
            if guess != token:
                break

    def note(self, is_right: bool) -> None:
        self.rate += (is_right - self.rate) / MEMORY

    def rest(self) -> None:
        """A model that is not being tried looks slowly better, so that one bad spell does not rule it out for good."""
        self.rate += (self.hopeful - self.rate) / MEMORY
        self.cost.floor *= 1 - 0.1 / MEMORY

    def forget(self, sequence: Sequence) -> None:
        self.shadows.pop(sequence, None)

    @abstractmethod
    def _place(self, sequence: Sequence, shadow: Sequence, tokens: list[int], length: int, plan: Plan) -> bool:
        """Find a shadow blocks for `length` positions, and set how many of its new `tokens` they hold already."""


class RoughModel(Drafter):
    """The served model at half the bytes. It writes ahead in the sequence's own blocks, and real steps overwrite it."""

    is_rough, hopeful = True, 0.97

    def _place(self, sequence: Sequence, shadow: Sequence, tokens: list[int], length: int, plan: Plan) -> bool:
        shadow.blocks, shadow.num_computed = sequence.blocks, len(tokens) - 1
        return self.pool.grow(sequence, length)


class SmallModel(Drafter):
    """A second model. Its cache catches up only when guesses are wanted, and by one step's rows at a time."""

    is_rough, hopeful = False, 0.8

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        super().__init__(backend, vocab_size, BlockPool(backend.capacity.num_blocks, backend.capacity.block_size))
        self.known: dict[Sequence, int] = {}  # how many of a shadow's tokens are not guesses

    def forget(self, sequence: Sequence) -> None:
        self.known.pop(sequence, None)
        if shadow := self.shadows.pop(sequence, None):
            self.pool.release(shadow)

    def _place(self, sequence: Sequence, shadow: Sequence, tokens: list[int], length: int, plan: Plan) -> bool:
        if length > self.backend.capacity.max_context:
            return False
        known = self.known.get(sequence, 0)
        kept = min(shadow.num_computed, known + count_shared(shadow.tokens[known:], tokens[known:]), len(tokens) - 1)
        shadow.tokens, shadow.num_computed, self.known[sequence] = tokens, kept, len(sequence.tokens)
        if not (
            shadow.blocks
            or self.pool.admit(shadow, self.pool.find_prefix(shadow, len(sequence.tokens) - 1), plan.copies)
        ):
            return False
        self.shadows[sequence] = shadow
        return self.pool.grow(shadow, length)
