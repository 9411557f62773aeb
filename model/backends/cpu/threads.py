"""How threads share a step.

Tasks are numbered through the whole step. Each thread has a run of every op's tasks, which keeps its
reads sequential, and takes from the others' runs when its own is done. So a step finishes even if a
helper is asleep or has lost its core, and which thread runs a task changes no bit.
"""

import threading
import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from .jit import inlined
from .simd import Pointer, atomic_add, atomic_load, compare_and_swap, longs, pause, yield_core

# Offsets into the shared counters, each on cache lines of its own.
SPACING = 16
PHASE, DISMISSED, PRESENT, FINISHED, CURSORS = (SPACING * line for line in range(5))  # PHASE is odd in an open step
MAPPED, TO_MAP = DISMISSED + 1, DISMISSED + 2  # addresses
PAGE = 4096
SPINS = 200  # before a waiting thread offers its core to the HTTP process
PATIENCE = 5000  # waits, a few milliseconds in all, before an idle helper sleeps


@inlined
def wait(waited: int) -> int:
    if waited < SPINS:
        pause()
    else:
        yield_core()
    return waited + 1


@inlined
def claim(counters: Pointer, owner: int, start: int, end: int) -> tuple[int, int]:
    """Take a third of what is left of an owner's run. Claims are few, because each waits for all earlier stores."""
    cursor = counters + (CURSORS + owner * SPACING)
    while True:
        seen = atomic_load(cursor)
        first = max(seen, start)
        last = min(first + 1 + (end - first) // 3, end)
        if first >= end or compare_and_swap(cursor, seen, last):
            return first, last


@inlined
def finish_op(counters: Pointer, done: int, end: int) -> None:
    """Report `done` tasks, and wait for every task before `end`."""
    if done:
        atomic_add(counters + FINISHED, done)
    waited = 0
    while atomic_load(counters + FINISHED) < end:
        waited = wait(waited)


@inlined
def open_step(counters: Pointer, num_threads: int) -> None:
    for line in range(num_threads + 1):
        counters[FINISHED + line * SPACING] = 0
    atomic_add(counters + PHASE, 1)


@inlined
def close_step(counters: Pointer) -> None:
    """Wait until no helper reads the step, so that the next may overwrite it."""
    atomic_add(counters + PHASE, 1)
    waited = 0
    while atomic_load(counters + PRESENT):
        waited = wait(waited)


@inlined
def join_step(counters: Pointer, previous: int) -> int:
    """Wait for a step other than `previous` and return its phase, or 0 if none comes soon."""
    waited = 0
    while waited < PATIENCE and not atomic_load(counters + DISMISSED):
        phase = atomic_load(counters + PHASE)
        if phase % 2 and phase != previous:
            atomic_add(counters + PRESENT, 1)
            if atomic_load(counters + PHASE) == phase:
                return phase
            leave_step(counters)
        waited = wait(waited)
    return 0


@inlined
def leave_step(counters: Pointer) -> None:
    atomic_add(counters + PRESENT, -1)


@inlined
def map_pages(counters: Pointer) -> None:
    """Write to new memory between steps. In a VM that can take 2 ms a megabyte, and within a task all would wait."""
    while counters[MAPPED] < atomic_load(counters + TO_MAP):
        compare_and_swap(longs(counters[MAPPED]), 0, 0)  # changes nothing, even if a step has got there first
        counters[MAPPED] += PAGE


class Team:
    """The caller is thread 0. The helpers end when the team is dropped."""

    latest: ClassVar[np.ndarray] = np.zeros(CURSORS, np.int64)  # the counters of the team that ran last

    def __init__(self, num_threads: int, work: Callable[..., None], first_unmapped: int) -> None:
        self.counters = counters = np.zeros(CURSORS + num_threads * SPACING, np.int64)
        counters[MAPPED] = first_unmapped
        self.work = lambda thread: work(counters, thread, num_threads)
        self.alarms = [threading.Event() for _ in range(num_threads - 1)]
        dropped = threading.Event()
        for thread, alarm in enumerate(self.alarms, 1):
            threading.Thread(target=_help, args=(self.work, thread, alarm, dropped), daemon=True).start()
        weakref.finalize(self, _set_all, [dropped, *self.alarms])

    def expect_writes(self, end: int) -> None:
        """Have a helper map the memory from `first_unmapped` to this address."""
        self.counters[TO_MAP] = max(self.counters[TO_MAP], end)

    def run(self) -> None:
        if Team.latest is not self.counters:  # another model's helpers must not spin on our cores
            Team.latest[DISMISSED], self.counters[DISMISSED], Team.latest = 1, 0, self.counters
        _set_all(self.alarms)
        self.work(0)


def _set_all(events: list[threading.Event]) -> None:
    for event in events:
        if not event.is_set():
            event.set()


def _help(work: Callable[[int], None], thread: int, alarm: threading.Event, dropped: threading.Event) -> None:
    while alarm.wait() and not dropped.is_set():
        alarm.clear()
        work(thread)
