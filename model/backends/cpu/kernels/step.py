"""Walk the table of ops, on every thread at once."""

from enum import IntEnum

from ..jit import EntryPoint, inlined, merged
from ..simd.pointers import NULL, Floats, Ints, Longs, Pointer
from ..simd.records import Record, reader_of
from . import attention, convolution, delta_rule, experts, integers, linear, rows, sampling, store, threads
from .records import Step

FEW_ROWS = 8  # each thread quantizes this many for itself sooner than it could wait for the others


class Kind(IntEnum):
    """An op's, named as the Record of its arguments is."""

    EmbedOp = 0
    QuantizeOp = 1
    LinearOp = 2
    StoreOp = 3
    AttendOp = 4
    ElementwiseOp = 5
    NormalizeOp = 6
    SelectOp = 7
    PoolOp = 8
    RouteOp = 9
    DispatchOp = 10
    CombineOp = 11
    SampleOp = 12
    ConvolveOp = 13
    DeltaRuleOp = 14


class Entry(Record):
    """One line of the table."""

    kind: int
    selected: bool  # whether the op runs on the samples, and not on all rows
    copies: int = 1  # of each row: a mixture of experts has one for each pick
    expert_start: Ints = NULL  # for one expert's product: its first row, and the next expert's
    may_be_private: bool = False  # for a product and the op that quantizes for it; see FEW_ROWS
    arguments: int = 0  # the address of its Record
    next_product: int = 0  # the address of the next LinearOp, whose weights this one prefetches


class Workspace(Record):
    """What stays the same from step to step."""

    entries: int  # the address of the table
    tilings: int  # the address of an array of attention.Tiling
    num_tilings: int
    scratch: Floats  # [thread][scratch_stride]
    scratch_stride: int
    private_input_at: int  # in a thread's scratch


read_workspace = reader_of(Workspace)
read_step = reader_of(Step)
read_entry = reader_of(Entry)
read_tiling = reader_of(attention.Tiling)
read_embed = reader_of(linear.EmbedOp)
read_quantize = reader_of(integers.QuantizeOp)
read_linear = reader_of(linear.LinearOp)
read_store = reader_of(store.StoreOp)
read_attend = reader_of(attention.AttendOp)
read_elementwise = reader_of(rows.ElementwiseOp)
read_normalize = reader_of(rows.NormalizeOp)
read_select = reader_of(rows.SelectOp)
read_pool = reader_of(rows.PoolOp)
read_route = reader_of(experts.RouteOp)
read_dispatch = reader_of(experts.DispatchOp)
read_combine = reader_of(experts.CombineOp)
read_convolve = reader_of(convolution.ConvolveOp)
read_delta_rule = reader_of(delta_rule.DeltaRuleOp)
read_sample = reader_of(sampling.SampleOp)


@EntryPoint
def work(
    workspace_at: int,
    step_at: int,
    weights: Pointer,
    cache: Pointer,
    counters: Longs,
    thread: int,
    num_threads: int,
) -> None:
    """Thread 0 runs one step. Any other helps with steps for as long as they keep coming.

    There are two Steps at `step_at`. The second has only the sampled rows, for attention that needs no others.
    """
    workspace = read_workspace(workspace_at, 0)
    step = read_step(step_at, 0)
    if thread == 0:
        for index in range(workspace.num_tilings):
            tiling = read_tiling(workspace.tilings, index)
            attention.plan_tiles(tiling, read_step(step_at, tiling.selected))
        threads.open_step(counters, num_threads)
    phase = 0
    while True:
        if thread == 1:
            threads.map_pages(counters)
        if thread != 0:
            phase = threads.join_step(counters, phase)
            if phase == 0:
                return
        first_task = 0
        for index in range(step.first_op, step.end_op):
            own = read_step(step_at, 1 if attends_on_samples(read_entry(workspace.entries, index)) else 0)
            first_task = share_op(workspace, index, own, weights, cache, counters, thread, num_threads, first_task)
        if thread == 0:
            threads.close_step(counters)
            return
        threads.leave_step(counters)


@inlined
def attends_on_samples(entry: Entry) -> bool:
    return entry.selected != 0 and entry.kind in (Kind.StoreOp.value, Kind.AttendOp.value)


@inlined
def count_rows(entry: Entry, step: Step) -> int:
    if entry.expert_start:
        return entry.expert_start[1] - entry.expert_start[0]
    return entry.copies * (step.num_samples if entry.selected else step.num_rows)


@inlined
def is_private(entry: Entry, num_rows: int) -> bool:
    """Whether each thread quantizes a product's input for itself."""
    return entry.may_be_private and num_rows <= FEW_ROWS


@inlined
def count_tasks(entry: Entry, step: Step, num_rows: int) -> int:
    if entry.kind == Kind.LinearOp.value:
        return linear.count_tasks(read_linear(entry.arguments, 0), num_rows)
    if entry.kind == Kind.QuantizeOp.value and is_private(entry, num_rows):
        return 0
    if entry.kind == Kind.StoreOp.value:
        return read_store(entry.arguments, 0).num_kv_heads * num_rows
    if entry.kind == Kind.AttendOp.value:
        op = read_attend(entry.arguments, 0)
        return op.num_kv_heads * op.tiling.count[0]
    if entry.kind == Kind.RouteOp.value:
        return 1
    if entry.kind == Kind.ConvolveOp.value:
        return convolution.count_tasks(read_convolve(entry.arguments, 0), step)
    if entry.kind == Kind.DeltaRuleOp.value:
        return read_delta_rule(entry.arguments, 0).num_heads * step.num_sequences
    return num_rows


@merged
def share_op(
    workspace: Workspace,
    index: int,
    step: Step,
    weights: Pointer,
    cache: Pointer,
    counters: Longs,
    thread: int,
    num_threads: int,
    first_task: int,
) -> int:
    """Run tasks of one op until none is left. Return the number of the next op's first task."""
    entry = read_entry(workspace.entries, index)
    num_rows = count_rows(entry, step)
    num_tasks = count_tasks(entry, step, num_rows)
    scratch = workspace.scratch + thread * workspace.scratch_stride
    num_done = 0
    for turn in range(num_threads):
        owner = (thread + turn) % num_threads
        run_start = first_task + num_tasks * owner // num_threads
        run_end = first_task + num_tasks * (owner + 1) // num_threads
        while True:
            claim_start, claim_end = threads.claim(counters, owner, run_start, run_end)
            if claim_start >= run_end:
                break
            for task in range(claim_start - first_task, claim_end - first_task):
                if entry.kind == Kind.LinearOp.value:
                    ends_run = first_task + task + 1 == run_end
                    next_strip = likely_next_strip(entry, task, ends_run, num_rows, thread, num_threads)
                    run_product(workspace, index, step, weights, task, num_rows, next_strip, num_done == 0, scratch)
                else:
                    run_task(entry, step, weights, cache, task, num_rows, scratch)
                num_done += 1
    threads.finish_op(counters, num_done, first_task + num_tasks)
    return first_task + num_tasks


@inlined
def likely_next_strip(entry: Entry, task: int, ends_run: bool, num_rows: int, thread: int, num_threads: int) -> int:
    """The weights that a thread will probably read next: its run's next strip, or the start of its next run."""
    if not ends_run:
        return linear.strip_offset(read_linear(entry.arguments, 0), task + 1)
    coming = read_linear(entry.next_product, 0)
    return linear.strip_offset(coming, linear.count_tasks(coming, num_rows) * thread // num_threads)


@merged
def run_product(
    workspace: Workspace,
    index: int,
    step: Step,
    weights: Pointer,
    task: int,
    num_rows: int,
    next_strip: int,
    is_threads_first: bool,
    scratch: Floats,
) -> None:
    entry = read_entry(workspace.entries, index)
    op = read_linear(entry.arguments, 0)
    x = op.x.start
    tile_stride = op.tile_stride
    if is_private(entry, num_rows):
        x = scratch + workspace.private_input_at
        tile_stride = FEW_ROWS * op.x.stride
        if is_threads_first:
            skipped = read_quantize(read_entry(workspace.entries, index - 1).arguments, 0)
            for row in range(num_rows):
                integers.quantize_row(skipped, row, x, tile_stride, scratch)
    first_row = entry.expert_start[0] if entry.expert_start else 0
    linear.linear(op, step, weights, task, first_row, num_rows, x, tile_stride, next_strip, scratch)


@merged
def run_task(
    entry: Entry, step: Step, weights: Pointer, cache: Pointer, task: int, num_rows: int, scratch: Floats
) -> None:
    kind = entry.kind
    arguments = entry.arguments
    if kind == Kind.QuantizeOp.value:
        op = read_quantize(arguments, 0)
        integers.quantize_row(op, task, op.y, op.group_stride, scratch)
    elif kind == Kind.StoreOp.value:
        store.rotate_and_store(read_store(arguments, 0), step, cache, task, scratch)
    elif kind == Kind.AttendOp.value:
        attention.attend(read_attend(arguments, 0), step, cache, task, scratch)
    elif kind == Kind.EmbedOp.value:
        linear.embed(read_embed(arguments, 0), step, weights, task, scratch)
    elif kind == Kind.ElementwiseOp.value:
        rows.elementwise(read_elementwise(arguments, 0), task)
    elif kind == Kind.NormalizeOp.value:
        rows.normalize_row(read_normalize(arguments, 0), task)
    elif kind == Kind.SelectOp.value:
        rows.select(read_select(arguments, 0), step, task)
    elif kind == Kind.PoolOp.value:
        rows.pool(read_pool(arguments, 0), step, task)
    elif kind == Kind.RouteOp.value:
        experts.route(read_route(arguments, 0), num_rows, scratch)
    elif kind == Kind.DispatchOp.value:
        experts.dispatch(read_dispatch(arguments, 0), task)
    elif kind == Kind.CombineOp.value:
        experts.combine(read_combine(arguments, 0), task)
    elif kind == Kind.ConvolveOp.value:
        convolution.convolve(read_convolve(arguments, 0), step, task, scratch)
    elif kind == Kind.DeltaRuleOp.value:
        delta_rule.scan(read_delta_rule(arguments, 0), step, task, scratch)
    else:
        sampling.sample(read_sample(arguments, 0), step, task, scratch)
