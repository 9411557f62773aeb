"""Guess tokens with a small model. It draws with the request's own noise, so it agrees even on sampled text."""

import time

from redpoll.model.batch import Backend
from redpoll.server.engine.blocks import BlockPool
from redpoll.server.engine.cost import StepCost
from redpoll.server.engine.plan import Plan
from redpoll.server.engine.sequence import Sequence

HOPEFUL = 0.8  # the hit rate that is assumed at first, and crept back to while the model is not tried


class DraftModel:
    """Each sequence has a shadow in the small model's cache, which catches up only when guesses are wanted."""

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.pool = BlockPool(backend.capacity.num_blocks, backend.capacity.block_size)
        self.shadows: dict[Sequence, tuple[Sequence, int]] = {}  # with how many of its tokens are not guesses
        self.cost, self.rate = StepCost(), HOPEFUL

    def guess(self, sequences: list[Sequence], count: int) -> dict[Sequence, list[int]]:
        """A sequence gets none if its shadow has no room, or is more than a step behind."""
        plan, ready = Plan(self.backend.capacity.max_rows), {}
        for sequence in sequences:
            if len(plan.tokens) < plan.max_rows and (shadow := self._catch_up(sequence, count, plan)):
                plan.add(shadow, min(len(shadow.tokens), shadow.num_computed + plan.max_rows - len(plan.tokens)))
                if shadow.tokens[-1] < 0:
                    ready[sequence] = shadow
        for turn in range(count if plan.chunks else 0):
            if turn:
                plan = Plan(plan.max_rows)
                for shadow in ready.values():
                    plan.add(shadow, len(shadow.tokens))
            started = time.perf_counter()
            drawn = self.backend.launch(plan.batch())().tokens.tolist()
            self.cost.observe(len(plan.tokens), time.perf_counter() - started)
            for shadow, token in zip(ready.values(), drawn, strict=True):
                shadow.tokens[-1] = token
            if not ready:
                break
        return {sequence: shadow.tokens[-count:] for sequence, shadow in ready.items()}

    def rest(self) -> None:
        self.rate += (HOPEFUL - self.rate) / 500

    def forget(self, sequence: Sequence) -> None:
        if sequence in self.shadows:
            self.pool.release(self.shadows.pop(sequence)[0])

    def _catch_up(self, sequence: Sequence, count: int, plan: Plan) -> Sequence | None:
        tokens = sequence.tokens
        if len(tokens) + count > self.backend.capacity.max_context:
            return None
        shadow, known = self.shadows.get(sequence) or (Sequence(sequence.request, self.vocab_size), 0)
        for guess, token in zip(shadow.tokens[known:], tokens[known:], strict=False) if known else ():
            self.rate += ((guess == token) - self.rate) / 100
            if guess != token:
                break
            known += 1
        shadow.tokens, shadow.next_scored = list(tokens), len(tokens)
        shadow.num_computed = min(shadow.num_computed, known, len(tokens) - 1)
        if not (shadow.blocks or self.pool.admit(shadow, self.pool.find_prefix(shadow, len(tokens) - 1), plan.copies)):
            return None
        self.shadows[sequence] = shadow, len(tokens)
        return shadow if self.pool.grow(shadow, len(tokens) + count) else None
