"""Walk the table of ops, on every thread at once."""

import numpy as np

from . import threads
from .attention import attend, plan_tiles, rotate_and_store
from .experts import combine, dispatch, route
from .functions import average, copy, normalize
from .integers import FEW_ROWS, RECORD, quantize_row
from .jit import EntryPoint, inlined, merged
from .linear import count_blocks, count_strips, embed, linear
from .sampling import sample
from .simd import Pointer, floats, ints, longs
from .tables import Kind, Record
from .tiles import STRIP


@EntryPoint
def work(
    ops: np.ndarray, steps: np.ndarray, weights: Pointer, cache: Pointer, shared: np.ndarray, thread: int, team: int
) -> None:
    """Thread 0 runs one step. Any other helps with steps for as long as they keep coming."""
    counters, step, phase = longs(shared.ctypes.data), steps[0], 0
    if thread == 0:
        plan_tiles(step)
        threads.open_step(counters, team)
    while True:
        if thread == 1:
            threads.map_pages(counters)
        if thread:
            phase = threads.join_step(counters, phase)
            if not phase:
                return
        base = 0
        for index in range(step.first_op, step.last_op):
            base = share_op(ops, index, step, weights, cache, counters, thread, team, base)
        if thread == 0:
            threads.close_step(counters)
            return
        threads.leave_step(counters)


@inlined
def count_rows(op: Record, step: Record) -> int:
    if op.kind == Kind.LINEAR.value and op.routes:
        return ints(op.routes)[1] - ints(op.routes)[0]
    return op.copies * (step.num_samples if op.selected else step.num_rows)


@inlined
def is_private(op: Record, rows: int) -> bool:
    """Whether each thread quantizes a product's input for itself."""
    return op.may_be_private and rows <= FEW_ROWS


@inlined
def count_tasks(op: Record, step: Record, rows: int) -> int:
    if op.kind == Kind.LINEAR.value:
        return count_strips(op.width, op.gated) * count_blocks(op, rows)
    if op.kind == Kind.QUANTIZE.value and is_private(op, rows):
        return 0
    if op.kind == Kind.ROUTE.value:
        return 1
    if op.kind == Kind.STORE.value:
        return step.num_kv_heads * rows
    return step.num_kv_heads * step.num_tiles if op.kind == Kind.ATTEND.value else rows


@merged
def share_op(
    ops: np.ndarray,
    index: int,
    step: Record,
    weights: Pointer,
    cache: Pointer,
    counters: Pointer,
    thread: int,
    team: int,
    base: int,
) -> int:
    """Run tasks of one op, numbered from `base`, until none is left. Return the next op's base."""
    op = ops[index]
    rows = count_rows(op, step)
    count, done, scratch = count_tasks(op, step, rows), 0, step.scratch + thread * step.scratch_stride
    for turn in range(team):
        owner = (thread + turn) % team
        start, end = base + count * owner // team, base + count * (owner + 1) // team
        task = last = 0
        while True:
            task += 1
            if task >= last:
                task, last = threads.claim(counters, owner, start, end)
                if task >= end:
                    break
            if op.kind == Kind.LINEAR.value:
                # Prefetch what this thread is likely to read next: the run's next strip, or its own next run.
                coming, strip = op, task + 1 - base
                if task + 1 == end:
                    coming = ops[op.next_linear]
                    strip = count_tasks(coming, step, rows) * thread // team
                ahead = coming.weight + strip % count_strips(coming.width, coming.gated) * STRIP * coming.depth
                x, stride = floats(op.x), op.input_stride
                if is_private(op, rows):
                    x, stride = floats(scratch) + step.private_at, FEW_ROWS * RECORD
                    for row in range(0 if done else rows):
                        quantize_row(ops[index - 1], step, row, x, stride, floats(scratch))
                linear(op, step, weights, rows, task - base, x, stride, ahead, floats(scratch))
            else:
                run_task(op, step, weights, cache, task - base, scratch)
            done += 1
    threads.finish_op(counters, done, base + count)
    return base + count


@merged
def run_task(op: Record, step: Record, weights: Pointer, cache: Pointer, task: int, scratch: int) -> None:
    if op.kind == Kind.EMBED.value:
        embed(op, step, weights, task)
    elif op.kind == Kind.SELECT.value:
        copy(floats(op.x) + ints(step.sample_rows)[task] * op.x_stride, floats(op.y) + task * op.y_stride, op.width)
    elif op.kind == Kind.NORM.value:
        x, y = floats(op.x) + task * op.x_stride, floats(op.y) + task * op.y_stride
        normalize(x, y, op.width, floats(op.scale), op.shift != 0, floats(op.shift), op.epsilon)
    elif op.kind == Kind.QUANTIZE.value:
        quantize_row(op, step, task, floats(op.y), op.y_stride, floats(scratch))
    elif op.kind == Kind.STORE.value:
        rotate_and_store(op, step, cache, task // step.num_kv_heads, task % step.num_kv_heads, floats(scratch))
    elif op.kind == Kind.ATTEND.value:
        attend(op, step, cache, task % step.num_tiles, task // step.num_tiles, floats(scratch))
    elif op.kind == Kind.POOL.value:
        last = ints(step.sample_rows)[task]
        length = ints(step.positions)[last] + 1
        rows = floats(op.x) + (last + 1 - length) * op.x_stride
        average(rows, op.x_stride, length if op.mean else 1, floats(op.y) + task * op.y_stride, op.width)
    elif op.kind == Kind.ROUTE.value:
        route(op, count_rows(op, step), scratch)
    elif op.kind == Kind.DISPATCH.value:
        dispatch(op, task)
    elif op.kind == Kind.COMBINE.value:
        combine(op, task)
    else:
        sample(op, step, task, scratch)
