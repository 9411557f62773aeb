"""The threads that run a back end's steps. kernels/threads.py says how they share one."""

import threading
import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from .kernels.threads import CURSORS, DISMISSED, MAPPED, SPACING, TO_MAP
from .simd.pointers import Pointer


class Team:
    """The caller is thread 0. The helpers end when the team is dropped."""

    latest_counters: ClassVar[np.ndarray] = np.zeros(CURSORS, np.int64)  # of the team that ran last

    def __init__(self, num_threads: int, work: Callable[[Pointer, int, int], None], region_starts: list[int]) -> None:
        """`work` takes the shared counters, a thread's number and how many there are."""
        self.counters = np.zeros(CURSORS + num_threads * SPACING, np.int64)
        self.counters[MAPPED:TO_MAP] = region_starts
        counters = Pointer.to(self.counters)
        self.work = lambda thread: work(counters, thread, num_threads)  # a helper must not keep `self` alive
        self.wake_ups = [threading.Event() for _ in range(num_threads - 1)]
        dropped = threading.Event()
        for thread, wake_up in enumerate(self.wake_ups, start=1):
            threading.Thread(target=help_until, args=(dropped, wake_up, self.work, thread), daemon=True).start()
        weakref.finalize(self, set_all, [dropped, *self.wake_ups])

    def expect_writes(self, region: int, end: int) -> None:
        """Have a helper map a region's memory from its start to this address."""
        self.counters[TO_MAP + region] = max(self.counters[TO_MAP + region], end)

    def run(self) -> None:
        if Team.latest_counters is not self.counters:  # another model's helpers must not spin on our cores
            Team.latest_counters[DISMISSED] = 1
            self.counters[DISMISSED] = 0
            Team.latest_counters = self.counters
        set_all(self.wake_ups)
        self.work(0)


def set_all(events: list[threading.Event]) -> None:
    for event in events:
        if not event.is_set():
            event.set()


def help_until(dropped: threading.Event, wake_up: threading.Event, work: Callable[[int], None], thread: int) -> None:
    while wake_up.wait() and not dropped.is_set():
        wake_up.clear()
        work(thread)
