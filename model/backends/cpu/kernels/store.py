"""Norm and rotate a row's queries and keys, and put its keys and values in the cache."""

from ..jit import kernel
from ..simd.pointers import Floats, Pointer
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.vectors import load
from . import pages
from .functions import multiply_channels, normalize, store_first
from .pages import PageLayout
from .records import Matrix, NormVectors, Step, row_of


class RopeTable(Record):
    rotations: Matrix  # [position][cosines, sines]
    width: int  # 0 for no RoPE
    interleaved: bool


class StoreOp(Record):
    queries: Matrix
    keys: Matrix  # null if there are only queries
    values: Matrix
    y: Matrix
    num_kv_heads: int
    group_size: int
    layout: PageLayout
    query_norm: NormVectors  # these three have vectors for each head
    key_norm: NormVectors
    value_norm: NormVectors
    rope: RopeTable
    query_growth: Floats  # a factor for each position, or null
    key_factors: Floats  # [head][head_size], or null; see outliers.py
    value_factors: Floats


@kernel
def rotate_and_store(op: StoreOp, step: Step, cache: Pointer, task: int, scratch: Floats) -> None:
    """A task is one key-value head of one row, and the queries that share it."""
    row, head = divmod(task, op.num_kv_heads)
    position = step.positions[row]
    size = op.layout.head_size
    key = scratch
    temporary = key + (size + LANES)
    spare = temporary + (size + LANES)

    for query_head in range(head * op.group_size, (head + 1) * op.group_size):
        start = query_head * size
        query = normalize(row_of(op.queries, row) + start, temporary, size, op.query_norm, start)
        y = row_of(op.y, row) + start
        rotate(op.rope, position, query, y, size, spare)
        if op.query_growth:
            for at in range(0, size, LANES):
                store_first(y + at, load(y + at) * op.query_growth[position], size - at, spare)

    if not op.keys.start:
        return
    start = head * size
    normed_key = normalize(row_of(op.keys, row) + start, temporary, size, op.key_norm, start)
    rotate(op.rope, position, normed_key, key, size, spare)
    value = normalize(row_of(op.values, row) + start, temporary, size, op.value_norm, start)
    if op.key_factors:
        multiply_channels(key, op.key_factors + start, key, size)
        value = multiply_channels(value, op.value_factors + start, temporary, size)

    block, lane = divmod(position, LANES)
    page = pages.page_at(pages.pages_of(cache, op.layout, head), op.layout, step, step.table_starts[row] + block)
    pages.put(page, op.layout, lane, key, value, spare)


@kernel
def rotate(rope: RopeTable, position: int, x: Floats, y: Floats, size: int, spare: Floats) -> None:
    """Write one head to y."""
    num_pairs = rope.width // 2
    cosines = row_of(rope.rotations, position)
    sines = cosines + num_pairs
    if rope.interleaved:
        for pair in range(num_pairs):
            y[2 * pair] = x[2 * pair] * cosines[pair] - x[2 * pair + 1] * sines[pair]
            y[2 * pair + 1] = x[2 * pair + 1] * cosines[pair] + x[2 * pair] * sines[pair]
    else:
        for at in range(0, num_pairs, LANES):
            first = load(x + at)
            second = load(x + (num_pairs + at))
            cos = load(cosines + at)
            sin = load(sines + at)
            store_first(y + at, first * cos - second * sin, num_pairs - at, spare)
            store_first(y + (num_pairs + at), second * cos + first * sin, num_pairs - at, spare)
    for at in range(rope.width, size, LANES):
        store_first(y + at, load(x + at), size - at, spare)
