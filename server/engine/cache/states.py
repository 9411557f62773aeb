"""Recurrent layers' states. A state cannot be taken back, so one is saved wherever a sequence may have to go on from.

A running sequence updates a slot of its own. Each guess in a draft gets another, and the last right one takes over. A
snapshot is a state that others can find: by the last full block before it, and the tokens that follow that block.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....model.batch import NO_STATE, Capacity, StateSlots
from ..plan import Chunk, Plan
from ..sequence import PendingSnapshot, Sequence
from .tree import Block

# A snapshot's weight is how likely it is to be wanted, beside one at a fork or at the end of a reply.
WEIGHTS_BY_DISTANCE = {  # from a prompt's end
    1: 1.0,  # for the same prompt again
    8: 1.0,  # for a next turn whose template drops the opening of the thoughts
    64: 0.25,  # for a prompt that differs in its last words
}
INTERVAL_WEIGHT = 1 / 16
LEAST_FORK_GAIN = 16  # tokens
# Of the slots, so that some are always left for snapshots.
SHARE_FOR_SEQUENCES = 0.75  # with their drafts
SHARE_FOR_GUESSES = 0.25
TICK = 1e-3  # of the clock, at each use, so that the older of two equals goes first

Tail = tuple[int, ...]
ParentOf = Callable[[int], Block]  # of a sequence's block, by its index


class Snapshot(NamedTuple):
    parent: Block
    tail: Tail
    worth: float


class StatePool:
    """Each slot that has been used is held by a sequence, a snapshot, or free.

    Snapshots are evicted by GreedyDual (Young, 1994): the more one is worth, the longer it outlasts its last use.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.num_slots = capacity.num_states
        self.block_size = capacity.block_size
        self.interval = capacity.snapshot_interval
        self.num_used = 0  # ever; the others' memory is untouched
        self.free: list[int] = []
        self.snapshots: dict[int, Snapshot] = {}  # by slot
        self.by_parent: dict[Block, dict[Tail, int]] = {}
        self.priorities = np.full(self.num_slots, np.inf)  # of the snapshots; the least goes first
        self.clock = 0.0  # it rises to the priority of each one evicted, and by a TICK at each use
        self.num_sequences = 0
        self.num_guesses = 0  # slots that sequences hold besides one each, and their pending snapshots

    @property
    def num_held(self) -> int:
        return self.num_used - len(self.free) - len(self.snapshots)

    @property
    def has_room(self) -> bool:
        return self.num_sequences < SHARE_FOR_SEQUENCES * self.num_slots and self.num_held < self.num_slots

    # A sequence's start and end

    def usable_length(self, sequence: Sequence, parents: list[Block], length: int) -> int:
        """Where its last snapshot is, up to `length`. `parents` is its path, from the root."""
        for index in range(length // self.block_size, -1, -1):
            if tails := self.by_parent.get(parents[index]):
                start = index * self.block_size
                for end in range(min(length, start + self.block_size - 1), start - 1, -1):
                    if (slot := tails.get(tuple(sequence.tokens[start:end]))) is not None:
                        self._refresh(slot)  # the sequence may have to wait for room
                        return end
        return 0

    def admit(self, sequence: Sequence, parent: Block, plan: Plan) -> None:
        position = sequence.num_computed_tokens
        source = self.by_parent[parent][self._tail(sequence, position)] if position else None
        slot = self._take()
        assert slot is not None
        if source is not None and source != slot:
            plan.state_copies.append((source, slot))
            self._refresh(source)
        sequence.states[position] = slot
        sequence.last_snapshot_position = position
        self.num_sequences += 1

    def publish(self, sequence: Sequence, parent_of: ParentOf) -> None:
        pending = sequence.pending_snapshots
        while pending and pending[0].position <= sequence.num_published_tokens:
            position, slot, worth = pending.pop(0)
            parent = parent_of(position // self.block_size)
            tail = self._tail(sequence, position)
            tails = self.by_parent.setdefault(parent, {})
            if tail in tails:
                self.free.append(slot)
            else:
                tails[tail] = slot
                self.snapshots[slot] = Snapshot(parent, tail, worth)
            self._refresh(tails[tail])

    def release(self, sequence: Sequence, parent_of: ParentOf) -> None:
        """Its own state becomes a snapshot: for the next turn, or for itself after a preemption."""
        position = sequence.num_computed_tokens
        self._keep_between(sequence, position, position)
        slot = sequence.states.pop(position)
        self.num_sequences -= 1
        if position > sequence.last_snapshot_position:
            sequence.pending_snapshots.append(PendingSnapshot(position, slot, worth=min(position, self.interval)))
        else:
            self.free.append(slot)
        self.publish(sequence, parent_of)

    def forget(self, parent: Block) -> None:
        for slot in list(self.by_parent.get(parent, {}).values()):
            self._evict(slot)

    # A step

    def slots_for(self, plan: Plan) -> StateSlots:
        """A draft is cut short where its slots run out."""
        starts = [plan.positions[row] for row in plan.sequence_starts]
        for chunk, start in zip(plan.chunks, starts, strict=True):
            self._keep_between(chunk.sequence, min(start, end_of_certain_rows(chunk)), start)
        sources = [chunk.sequence.states[start] for chunk, start in zip(plan.chunks, starts, strict=True)]
        targets = np.full(plan.num_rows, NO_STATE, np.int32)
        for chunk, start, first_row in zip(plan.chunks, starts, plan.sequence_starts, strict=True):
            for position, slot in self._saves(chunk, start, plan):
                targets[first_row + (position - 1 - start)] = slot
        return StateSlots(np.array(sources, np.int32), targets)

    def _saves(self, chunk: Chunk, start: int, plan: Plan) -> Iterator[tuple[int, int]]:
        """The positions whose states a chunk's rows will write, each with its slot."""
        sequence = chunk.sequence
        certain_end = end_of_certain_rows(chunk)
        if certain_end > start:
            own = sequence.states.pop(start)
            sequence.states[certain_end] = own
            yield certain_end, own
            for position, slot in self._new_snapshots(sequence, start, certain_end):
                if position == start:  # the row before it is past
                    plan.state_copies.append((own, slot))
                else:
                    yield position, slot

        for position in range(max(start, certain_end) + 1, chunk.end + len(chunk.draft or ()) + 1):
            for_guess = self._take() if self._has_room_for_a_guess() else None
            if for_guess is None:
                chunk.draft = chunk.draft and chunk.draft[: max(position - 1 - chunk.end, 0)]
                return
            self.num_guesses += 1
            sequence.states[position] = for_guess
            yield position, for_guess

    def _has_room_for_a_guess(self) -> bool:
        for_guesses = min(SHARE_FOR_GUESSES * self.num_slots, SHARE_FOR_SEQUENCES * self.num_slots - self.num_sequences)
        return self.num_guesses < for_guesses

    def _new_snapshots(self, sequence: Sequence, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Those that are due before `end` and get a slot: each one's position, and that slot."""
        while True:
            due, weight = self._next_snapshot(sequence)
            position = max(due, start)
            if position >= end:
                return
            sequence.last_snapshot_position = position
            worth = weight * min(position, self.interval)
            slot = self._take(worth)
            if slot is not None:
                sequence.pending_snapshots.append(PendingSnapshot(position, slot, worth))
                yield position, slot

    def _next_snapshot(self, sequence: Sequence) -> tuple[int, float]:
        """Its position and its weight."""
        last = sequence.last_snapshot_position
        candidates = {last + self.interval: INTERVAL_WEIGHT}
        for distance, weight in WEIGHTS_BY_DISTANCE.items():
            if sequence.num_prompt_tokens - distance > last:
                candidates[sequence.num_prompt_tokens - distance] = weight
        if sequence.fork_position >= last + LEAST_FORK_GAIN:
            candidates[sequence.fork_position] = 1
        return min(candidates.items())

    def _keep_between(self, sequence: Sequence, first: int, last: int) -> None:
        """Free a sequence's states at other positions."""
        for position in [position for position in sequence.states if not first <= position <= last]:
            self.free.append(sequence.states.pop(position))
            self.num_guesses -= 1

    # Slots

    def _take(self, worth: float = np.inf) -> int | None:
        """Eviction is the last resort, and never of a snapshot that would outlast one of this worth."""
        if not self.free and self.num_used < self.num_slots:
            self.free.append(self.num_used)
            self.num_used += 1
        elif not self.free and self.snapshots:
            slot = int(self.priorities.argmin())
            if self.priorities[slot] <= self.clock + worth:
                self.clock = max(self.clock, self.priorities[slot])
                self._evict(slot)
        return self.free.pop() if self.free else None

    def _refresh(self, slot: int) -> None:
        self.clock += TICK
        self.priorities[slot] = self.clock + self.snapshots[slot].worth

    def _evict(self, slot: int) -> None:
        parent, tail, _ = self.snapshots.pop(slot)
        del self.by_parent[parent][tail]
        if not self.by_parent[parent]:
            del self.by_parent[parent]
        self.priorities[slot] = np.inf
        self.free.append(slot)

    def _tail(self, sequence: Sequence, position: int) -> Tail:
        return tuple(sequence.tokens[position - position % self.block_size : position])


def end_of_certain_rows(chunk: Chunk) -> int:
    """Those before it will never be computed again, so one slot serves them all."""
    first_guess = chunk.sequence.first_guess_position
    return chunk.end if first_guess is None else min(chunk.end, first_guess)
