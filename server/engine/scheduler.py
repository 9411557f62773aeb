"""Decide what each step computes.

There are no phases. A step spends its rows on closing the gap between the tokens that a sequence has
and the tokens computed for it: running sequences first, oldest first, then waiting ones.

A group is one API request. When room is short, the group with the fewest running sequences is admitted
first, and the one with the most gives way.
"""

from collections import Counter, OrderedDict, deque

from ...model.batch import Capacity
from .blocks import BlockPool
from .plan import Drafts, Plan
from .sequence import Sequence

WORTH_WAITING = 8  # tokens that another sequence is about to compute
MOST_COMPARED = 10_000  # blocks that one step may search or take for the sequences that it admits


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks, capacity.block_size)
        self.waiting: OrderedDict[int, deque[Sequence]] = OrderedDict()  # by group, oldest first
        self.running: list[Sequence] = []  # oldest first
        self.num_running: Counter[int] = Counter()  # by group
        self.shut_out: int | None = None  # the group that found no room in the last step
        self.num_preemptions = 0
        self.is_decoders_turn = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.setdefault(sequence.group, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.blocks:
            self._stop_waiting(sequence)
            return
        self.running.remove(sequence)
        self.pool.release(sequence)
        self.num_running[sequence.group] -= 1
        if not self.num_running[sequence.group]:
            del self.num_running[sequence.group]

    def schedule(self, drafts: Drafts, max_rows: int | None = None) -> Plan:
        """The drafts, with every running sequence's other rows, must fit in one step."""
        self._make_room()
        if self.capacity.has_encoder and not self.is_decoders_turn:  # steps alternate while both have work
            self.shut_out = self._admit(plan := Plan(self.capacity.max_rows, encodes=True))
            if plan.chunks:
                self.is_decoders_turn = not plan.targets  # an input that has its result needs no decoder
                return plan
        self.is_decoders_turn = False
        plan, running = Plan(min(max_rows or self.capacity.max_rows, self.capacity.max_rows)), self.running
        for index, sequence in enumerate(running):
            length = len(sequence.tokens)
            if (length >= sequence.max_length or sequence.constraint) and sequence.tokens[-1] < 0:
                continue  # the token in flight is its last, or one that its grammar must see first
            if sequence in drafts and self.pool.grow(sequence, length + len(drafts[sequence])):
                plan.add(sequence, length)
                plan.add_draft(sequence, drafts[sequence])
            elif length - sequence.num_computed == 1:
                plan.add(sequence, length)
            else:
                self._add_chunk(plan, sequence, running[index + 1 :])
        if not self.capacity.has_encoder:
            self.shut_out = self._admit(plan) if self.waiting else None
        return plan

    def _add_chunk(self, plan: Plan, sequence: Sequence, later: list[Sequence]) -> None:
        """Leave a row and a sample for each later sequence. A long prompt leaves half the rows to other prompts."""
        rows = plan.max_rows - len(plan.tokens) - len(later)
        samples = self.capacity.max_samples - len(plan.targets) - len(later)
        if len(sequence.tokens) - sequence.num_computed > rows:
            others_wait = self.shut_out is None and any(group != sequence.group for group in self.waiting)
            if others_wait or any(each.num_computed < each.num_prompt for each in later):
                rows //= 2
        plan.add(
            sequence,
            min(len(sequence.tokens), sequence.num_computed + max(rows, 1), sequence.next_scored - 1 + samples),
        )

    def _make_room(self) -> None:
        """Give every running sequence blocks for its tokens. The oldest is never preempted, and always fits."""
        size, shut_out = self.capacity.block_size, self.shut_out
        most = max(self.num_running.values(), default=0) if shut_out in self.waiting else 0
        if shut_out is not None and most > self.num_running[shut_out] + 1:
            self._preempt()
        for sequence in [each for each in self.running if len(each.tokens) > len(each.blocks) * size]:
            while sequence.blocks and not self.pool.grow(
                sequence, min(len(sequence.tokens), self.capacity.max_context)
            ):
                self._preempt()

    def _preempt(self) -> None:
        victim = max(reversed(self.running), key=lambda sequence: self.num_running[sequence.group])
        self.remove(victim)
        self.waiting.setdefault(victim.group, deque()).appendleft(victim)
        self.waiting.move_to_end(victim.group, last=False)
        self.num_preemptions += 1

    def _admit(self, plan: Plan) -> int | None:
        """Return the group that there was no room for, if any."""
        most, deferred = self.capacity.max_samples, set[int]()
        under_way = {upcoming(s, s.num_published) for s in self.running if s.num_published < s.num_prompt}
        compared_before, num_taken = self.pool.num_compared, 0
        while sequence := self._next_waiting(deferred):
            if self.pool.num_compared - compared_before + num_taken > MOST_COMPARED:
                return None
            if len(self.running) + len(deferred) >= most:
                return None if deferred else sequence.group
            fewest_rows = sequence.request.num_input or 1
            if len(plan.tokens) + fewest_rows > plan.max_rows or len(plan.targets) >= most or sequence.tokens[-1] < 0:
                return None
            prefix = self.pool.find_prefix(sequence, sequence.next_scored - 1)
            ahead = upcoming(sequence, prefix.length)
            if ahead in under_way and prefix.length + WORTH_WAITING < sequence.next_scored and not plan.encodes:
                deferred.add(sequence.group)
                continue
            if not self.pool.admit(sequence, prefix, plan.copies):
                return sequence.group
            num_taken += len(sequence.blocks)
            self._stop_waiting(sequence)
            self.running.append(sequence)
            self.num_running[sequence.group] += 1
            under_way.add(ahead)
            sequence.note_admission(prefix.length)
            if plan.encodes:
                plan.add(sequence, sequence.request.num_input)
            else:
                self._add_chunk(plan, sequence, [])
        return None

    def _next_waiting(self, skipped: set[int]) -> Sequence | None:
        chosen = None
        for group in self.waiting:
            if group not in skipped and (chosen is None or self.num_running[group] < self.num_running[chosen]):
                chosen = group
                if not self.num_running[group]:
                    break
        return None if chosen is None else self.waiting[chosen][0]

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting[sequence.group].remove(sequence)
        if not self.waiting[sequence.group]:
            del self.waiting[sequence.group]


def upcoming(sequence: Sequence, start: int) -> tuple[int, ...]:
    """Equal for two sequences that would next compute the same thing."""
    return sequence.request.tenant, start, *sequence.tokens[start : start + WORTH_WAITING]
