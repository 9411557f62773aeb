"""Decide what each step computes.

There are no phases. A step spends its rows on closing the gap between the tokens that a sequence has
and the tokens computed for it: running sequences first, oldest first, then waiting ones.

A group is one API request. When room is short, the group with the fewest running sequences is admitted
first, and the one with the most gives way.
"""

from collections import Counter, OrderedDict, deque
from operator import attrgetter

from ...model.batch import Capacity
from .cache.pool import BlockPool, CachedPrefix
from .plan import Drafts, Plan
from .sequence import Sequence

TOKENS_WORTH_WAITING_FOR = 8  # if another sequence is about to compute this many of a newcomer's, it waits for them
MAX_ADMISSION_BLOCKS = 10_000  # that one step may search or take for the sequences that it admits


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity)
        self.waiting: OrderedDict[int, deque[Sequence]] = OrderedDict()  # by group, oldest first
        self.running: list[Sequence] = []  # oldest first
        self.num_running: Counter[int] = Counter()  # by group
        self.blocked_group: int | None = None  # the one that found no room in the last step
        self.is_decoders_turn = False
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.setdefault(sequence.group, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.block_table:
            self._stop_running(sequence)
        else:
            self._stop_waiting(sequence)

    def schedule(self, drafts: Drafts, max_rows: int | None = None) -> Plan:
        """Plan the next step. The drafts, with every running sequence's other rows, must fit in it."""
        if self.blocked_group is not None:
            self._make_room_for(self.blocked_group)
        self._reserve_blocks()
        if max_rows is None or max_rows > self.capacity.max_rows:
            max_rows = self.capacity.max_rows
        if self.capacity.has_encoder:
            return self._schedule_with_encoder(drafts, max_rows)
        plan = self._plan_running(drafts, max_rows)
        self.blocked_group = self._admit(plan) if self.waiting else None
        self.pool.complete(plan)
        return plan

    def _schedule_with_encoder(self, drafts: Drafts, max_rows: int) -> Plan:
        """New inputs are encoded in steps of their own, which alternate with the decoder's while both have work."""
        if not self.is_decoders_turn:
            plan = Plan(self.capacity.max_rows, encodes=True)
            self.blocked_group = self._admit(plan)
            if plan.chunks:
                self.is_decoders_turn = plan.num_samples == 0  # an input that has its result needs no decoder
                return plan
        self.is_decoders_turn = False
        return self._plan_running(drafts, max_rows)

    # Running sequences

    def _plan_running(self, drafts: Drafts, max_rows: int) -> Plan:
        plan = Plan(max_rows)
        for index, sequence in enumerate(self.running):
            length = len(sequence.tokens)
            if (length >= sequence.max_length or sequence.constraint) and sequence.tokens[-1] < 0:
                continue  # the token in flight is its last, or one that its constraint must see first
            if drafts and sequence in drafts and self.pool.reserve(sequence, length + len(drafts[sequence])):
                plan.add(sequence, end=length)
                plan.add_draft(drafts[sequence])
            elif length - sequence.num_computed_tokens == 1:
                plan.add(sequence, length)
            else:
                self._add_chunk(plan, sequence, later=self.running[index + 1 :])
        return plan

    def _add_chunk(self, plan: Plan, sequence: Sequence, later: list[Sequence]) -> None:
        """Add as many of a sequence's tokens as leave a row and a sample for each of the `later` ones."""
        spare_rows = plan.max_rows - plan.num_rows - len(later)
        spare_samples = self.capacity.max_samples - plan.num_samples - len(later)
        num_uncomputed = len(sequence.tokens) - sequence.num_computed_tokens
        if num_uncomputed > spare_rows and self._other_prompts_want_rows(sequence, later):
            spare_rows //= 2
        end_by_rows = sequence.num_computed_tokens + max(spare_rows, 1)
        end_by_samples = sequence.next_sample_position - 1 + spare_samples
        plan.add(sequence, end=min(len(sequence.tokens), end_by_rows, end_by_samples))

    def _other_prompts_want_rows(self, sequence: Sequence, later: list[Sequence]) -> bool:
        can_admit = self.blocked_group is None
        if can_admit and any(group != sequence.group for group in self.waiting):
            return True
        return any(other.num_computed_tokens < other.num_prompt_tokens for other in later)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self.num_running[sequence.group] -= 1
        if not self.num_running[sequence.group]:
            del self.num_running[sequence.group]

    # Preemption

    def _make_room_for(self, group: int) -> None:
        """Preempt for a waiting group, but only if that leaves the groups more even than they were."""
        if group in self.waiting and max(self.num_running.values(), default=0) > self.num_running[group] + 1:
            self._preempt()

    def _reserve_blocks(self) -> None:
        """Give every running sequence blocks for its next step. The oldest is never preempted, and always fits."""
        capacity = self.capacity
        size = capacity.block_size
        table_of = attrgetter("window_table" if capacity.window else "block_table")
        outgrown = [sequence for sequence in self.running if len(sequence.tokens) > len(table_of(sequence)) * size]
        for sequence in outgrown:
            length = min(len(sequence.tokens), capacity.max_context, sequence.num_computed_tokens + capacity.max_rows)
            while sequence.block_table and not self.pool.reserve(sequence, length):  # it may itself be preempted
                self._preempt()

    def _preempt(self) -> None:
        """Send the youngest sequence of the largest group back to the front of the queue."""
        victim = max(reversed(self.running), key=lambda sequence: self.num_running[sequence.group])
        self._stop_running(victim)
        self.waiting.setdefault(victim.group, deque()).appendleft(victim)
        self.waiting.move_to_end(victim.group, last=False)
        self.num_preemptions += 1

    # Waiting sequences

    def _admit(self, plan: Plan) -> int | None:
        """Start waiting sequences until the step is full. If one finds no room, which may last, return its group."""
        work_under_way = {
            upcoming_work(sequence, sequence.num_published_tokens)
            for sequence in self.running
            if sequence.num_published_tokens < sequence.num_prompt_tokens
        }
        deferred_groups: set[int] = set()  # they wait for some of that work, and their places are kept
        num_searched_before = self.pool.num_searched
        num_blocks_taken = 0
        while sequence := self._next_waiting(deferred_groups):
            num_searched = self.pool.num_searched - num_searched_before
            if num_searched + num_blocks_taken > MAX_ADMISSION_BLOCKS:
                return None
            if len(self.running) + len(deferred_groups) >= self.capacity.max_samples:
                return None if deferred_groups else sequence.group
            if not self._can_join(plan, sequence):
                return None

            if sequence.awaited and is_restoring(sequence.awaited):  # a search would only find the same again
                deferred_groups.add(sequence.group)
                continue

            # The row before its first sample must be computed, for its logits.
            prefix = self.pool.find_prefix(sequence, max_length=sequence.next_sample_position - 1)
            work = upcoming_work(sequence, prefix.num_matched)
            could_reuse_work = prefix.num_matched + TOKENS_WORTH_WAITING_FOR < sequence.next_sample_position
            is_under_way = work in work_under_way and could_reuse_work and not plan.encodes
            sequence.awaited = self._restorer_of(sequence, prefix)
            if is_under_way or sequence.awaited:
                deferred_groups.add(sequence.group)
                continue

            if not self.pool.admit(sequence, prefix, plan):
                return sequence.group
            self._start_running(plan, sequence, prefix)
            work_under_way.add(work)
            num_blocks_taken += len(sequence.block_table)
        return None

    def _restorer_of(self, sequence: Sequence, prefix: CachedPrefix) -> Sequence | None:
        """One that is computing this one's tokens again, and will leave the window or state that it lacks."""
        least_gain = prefix.length + TOKENS_WORTH_WAITING_FOR
        if prefix.num_matched <= least_gain:
            return None
        for other in self.running:
            if least_gain < other.fork_position <= prefix.num_matched and is_restoring(other):
                start = other.fork_position - TOKENS_WORTH_WAITING_FOR
                if upcoming_work(other, start) == upcoming_work(sequence, start):
                    return other
        return None

    def _next_waiting(self, skipped_groups: set[int]) -> Sequence | None:
        """The first in the queue of the group with the fewest running sequences; of the oldest such group."""
        chosen = None
        for group in self.waiting:
            if group in skipped_groups:
                continue
            if chosen is None or self.num_running[group] < self.num_running[chosen]:
                chosen = group
                if not self.num_running[group]:  # no other can have fewer
                    break
        return None if chosen is None else self.waiting[chosen][0]

    def _can_join(self, plan: Plan, sequence: Sequence) -> bool:
        if sequence.tokens[-1] < 0:  # it was preempted with a token in flight
            return False
        min_rows = sequence.request.num_input or 1  # an encoder's input is computed whole
        return plan.num_rows + min_rows <= plan.max_rows and plan.num_samples < self.capacity.max_samples

    def _start_running(self, plan: Plan, sequence: Sequence, prefix: CachedPrefix) -> None:
        self._stop_waiting(sequence)
        self.running.append(sequence)
        self.num_running[sequence.group] += 1
        sequence.note_admission(num_cached_tokens=prefix.length)
        if plan.encodes:
            plan.add(sequence, end=sequence.request.num_input)
        else:
            self._add_chunk(plan, sequence, later=[])

    def _stop_waiting(self, sequence: Sequence) -> None:
        queue = self.waiting[sequence.group]
        queue.remove(sequence)
        if not queue:
            del self.waiting[sequence.group]


def is_restoring(sequence: Sequence) -> bool:
    """Whether it runs, and has yet to pass the tokens that the cache had for its full layers alone."""
    return bool(sequence.block_table) and sequence.num_published_tokens <= sequence.fork_position


def upcoming_work(sequence: Sequence, start: int) -> tuple[int, ...]:
    """A key that is equal for two sequences that would compute the same next few tokens from `start`."""
    return (sequence.request.tenant, start, *sequence.tokens[start : start + TOKENS_WORTH_WAITING_FOR])
