"""Decide what each step computes.

There are no phases. A step spends its rows on closing the gap between the tokens that a sequence has
and the tokens computed for it: running sequences first, oldest first, then waiting ones.
"""

from collections import deque

from redpoll.model.batch import Capacity
from redpoll.server.engine.blocks import BlockPool
from redpoll.server.engine.plan import Plan
from redpoll.server.engine.sequence import Sequence

WORTH_WAITING = 8  # tokens that another sequence is about to compute


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks, capacity.block_size)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def schedule(self, drafts: dict[Sequence, list[int]]) -> Plan:
        """The drafts, with every running sequence's other rows, must fit in one step."""
        plan, running, block_size, preemptions = Plan(), self.running, self.capacity.block_size, self.num_preemptions
        for index, sequence in enumerate(running):  # preemption shortens the list from its end
            length = len(sequence.tokens)
            if (length >= sequence.max_length or sequence.constraint) and sequence.tokens[-1] < 0:
                continue  # the token in flight is its last, or one that its grammar must see first
            if length > len(sequence.blocks) * block_size and not self._make_room(sequence, length):
                break
            if sequence in drafts and self.pool.grow(sequence, length + len(drafts[sequence])):
                plan.add(sequence, length)
                plan.add_draft(sequence, drafts[sequence])
            elif length - sequence.num_computed == 1:
                plan.add(sequence, length)
            else:
                self._add_chunk(plan, sequence, reserved=len(running) - index - 1)
        if self.waiting and self.num_preemptions == preemptions:
            self._admit(plan)
        return plan

    def _add_chunk(self, plan: Plan, sequence: Sequence, reserved: int) -> None:
        """Add as much as the step has room for, leaving a row and a sample each for `reserved` others."""
        rows = self.capacity.max_rows - len(plan.tokens) - reserved
        samples = self.capacity.max_samples - len(plan.targets) - reserved
        plan.add(sequence, min(len(sequence.tokens), sequence.num_computed + rows, sequence.next_scored - 1 + samples))

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt the youngest until the sequence fits, or is itself preempted. The oldest always fits."""
        while not self.pool.grow(sequence, length):
            youngest = self.running.pop()
            self.pool.release(youngest)
            self.waiting.appendleft(youngest)
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, plan: Plan) -> None:
        capacity = self.capacity
        deferred: list[Sequence] = []
        under_way = {
            upcoming(each, each.num_published) for each in self.running if each.num_published < each.num_prompt
        }
        while (
            self.waiting
            and len(plan.tokens) < capacity.max_rows
            and max(len(plan.targets), len(self.running) + len(deferred)) < capacity.max_samples
        ):
            sequence = self.waiting[0]
            prefix = self.pool.find_prefix(sequence, sequence.next_scored - 1)
            ahead = upcoming(sequence, prefix.length)
            if ahead in under_way and prefix.length + WORTH_WAITING < sequence.next_scored:
                deferred.append(self.waiting.popleft())
                continue
            if not self.pool.admit(sequence, prefix, plan.copies):
                break
            self.running.append(self.waiting.popleft())
            under_way.add(ahead)
            if sequence.num_cached is None:
                sequence.num_cached = prefix.length
            self._add_chunk(plan, sequence, reserved=0)
        self.waiting.extendleft(reversed(deferred))


def upcoming(sequence: Sequence, start: int) -> tuple[int, ...]:
    """Equal for two sequences that would next compute the same thing."""
    return sequence.request.tenant, start, *sequence.tokens[start : start + WORTH_WAITING]
