"""How threads share a step.

Tasks are numbered through the whole step. Each thread has a run of every op's tasks, which keeps its
reads sequential, and takes from the others' runs when its own is done. So a step finishes even if a
helper is asleep or has lost its core, and which thread runs a task changes no bit.
"""

from ..jit import inlined
from ..simd.atomics import atomic_add, atomic_load, compare_and_swap, pause, yield_core
from ..simd.pointers import Longs, as_longs

# Offsets into the shared counters. Those that change within a step are SPACING apart, on cache lines of their own.
SPACING = 16
PHASE = 0  # counts up as each step opens and closes, so it is odd within one
DISMISSED = SPACING  # set while another model has the cores
NUM_REGIONS = 3  # of the cache: its blocks, its window blocks and its states
MAPPED = DISMISSED + 1  # for each, the address that it has been mapped up to
TO_MAP = MAPPED + NUM_REGIONS  # and that it should be
PRESENT = 2 * SPACING  # how many helpers are in the step
FINISHED = 3 * SPACING  # how many of its tasks are done
CURSORS = 4 * SPACING  # for each thread, the next task of its run

PAGE_BYTES = 4096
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
def claim(counters: Longs, owner: int, start: int, end: int) -> tuple[int, int]:
    """Take a third of what is left of an owner's run. Claims are few, because each waits for all earlier stores."""
    cursor = counters + (CURSORS + owner * SPACING)
    while True:
        seen = atomic_load(cursor)
        claim_start = max(seen, start)
        claim_end = min(claim_start + 1 + (end - claim_start) // 3, end)
        if claim_start >= end or compare_and_swap(cursor, seen, claim_end):
            return claim_start, claim_end


@inlined
def finish_op(counters: Longs, num_done: int, end: int) -> None:
    """Report the tasks that this thread did, and wait for every task before `end`."""
    if num_done:
        atomic_add(counters + FINISHED, num_done)
    waited = 0
    while atomic_load(counters + FINISHED) < end:
        waited = wait(waited)


@inlined
def open_step(counters: Longs, num_threads: int) -> None:
    counters[FINISHED] = 0
    for thread in range(num_threads):
        counters[CURSORS + thread * SPACING] = 0
    atomic_add(counters + PHASE, 1)


@inlined
def close_step(counters: Longs) -> None:
    """Wait until no helper reads the step, so that the next may overwrite it."""
    atomic_add(counters + PHASE, 1)
    waited = 0
    while atomic_load(counters + PRESENT):
        waited = wait(waited)


@inlined
def join_step(counters: Longs, previous: int) -> int:
    """Wait for a step other than `previous` and return its phase, or 0 if none comes soon."""
    waited = 0
    while waited < PATIENCE and not atomic_load(counters + DISMISSED):
        phase = atomic_load(counters + PHASE)
        if phase % 2 and phase != previous:
            atomic_add(counters + PRESENT, 1)
            if atomic_load(counters + PHASE) == phase:  # else it closed before this thread was counted
                return phase
            leave_step(counters)
        waited = wait(waited)
    return 0


@inlined
def leave_step(counters: Longs) -> None:
    atomic_add(counters + PRESENT, -1)


@inlined
def map_pages(counters: Longs) -> None:
    """Write to new memory between steps. In a VM that can take 2 ms a megabyte, and within a task all would wait."""
    for region in range(NUM_REGIONS):
        mapped = counters + (MAPPED + region)
        while mapped[0] < atomic_load(counters + (TO_MAP + region)):
            compare_and_swap(as_longs(mapped[0]), 0, 0)  # changes nothing, even if a step has got there first
            mapped[0] += PAGE_BYTES
