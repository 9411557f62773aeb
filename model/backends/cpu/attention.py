"""Rotate, store and attend, over the paged cache. A block holds LANES tokens; pages.py has their layout."""

import numpy as np

from . import pages
from .functions import exp, lanes_between, multiply_channels, normalize, store_first
from .integers import GROUP
from .jit import inlined, kernel
from .outliers import KEY, OUTPUT, QUERY, VALUE
from .simd import LANES, TILE_ROWS, Pointer, floats, ints, largest, load, maximum, splat, store, total
from .tables import Record


@inlined
def head_cache(step: Record, cache: Pointer, layer: int, head: int) -> Pointer:
    """Where a key-value head starts in block 0."""
    return cache + (layer * step.num_kv_heads + head) * step.page_size


@inlined
def head_factors(op: Record, step: Record, kind: int, head: int) -> Pointer:
    return floats(op.factors) + (kind * step.num_kv_heads + head) * step.head_size


@kernel
def rotate_and_store(op: Record, step: Record, cache: Pointer, row: int, head: int, scratch: Pointer) -> None:
    """Handle one key-value head of one row, and the queries that share it."""
    size, group, position = step.head_size, step.num_heads // step.num_kv_heads, ints(step.positions)[row]
    x, room = floats(op.x) + row * op.x_stride, size + LANES
    key, evened, spare = scratch, scratch + room, scratch + 2 * room
    for query in range(head * group, (head + 1) * group):
        y = floats(op.y) + (row * op.y_stride + query * size)
        rotate(step, normed(x + query * size, size, op.scale, op.shift, op.epsilon, evened), y, position, spare)
    source = normed(x + (step.num_heads + head) * size, size, op.key_scale, op.key_shift, op.key_epsilon, evened)
    rotate(step, source, key, position, spare)
    value = x + (step.num_heads + step.num_kv_heads + head) * size
    if op.factors:
        multiply_channels(key, head_factors(op, step, KEY, head), key, size)
        value = multiply_channels(value, head_factors(op, step, VALUE, head), evened, size)

    block, lane = ints(step.block_tables)[ints(step.table_starts)[row] + position // LANES], position % LANES
    page = head_cache(step, cache, op.layer, head) + block * step.block_stride
    pages.put(cache, (step, page, lane, key, value, spare))


@inlined
def normed(x: Pointer, size: int, scale: int, shift: int, epsilon: float, y: Pointer) -> Pointer:
    """x itself if there is no `scale`."""
    if not scale:
        return x
    normalize(x, y, size, floats(scale), shift != 0, floats(shift), epsilon)
    return y


@kernel
def rotate(step: Record, x: Pointer, y: Pointer, position: int, spare: Pointer) -> None:
    """Write one head, rotated if the model uses RoPE."""
    size = step.head_size
    if not step.rotations:
        for at in range(0, size, LANES):
            store_first(y + at, load(x + at), size - at, spare)
        return
    half, angles = size // 2, floats(step.rotations) + position * size
    for at in range(0, half, LANES):
        low, high, cos, sin = load(x + at), load(x + (half + at)), load(angles + at), load(angles + (half + at))
        store_first(y + at, low * cos - high * sin, half - at, spare)
        store_first(y + (half + at), high * cos + low * sin, half - at, spare)


@inlined
def plan_tiles(step: Record) -> None:
    """Cut each sequence's queries, numbered row * group + head, into tiles."""
    group, starts, tiles, count = step.num_heads // step.num_kv_heads, ints(step.sequence_starts), ints(step.tiles), 0
    for sequence in range(step.num_sequences):
        for query in range(starts[sequence] * group, starts[sequence + 1] * group, TILE_ROWS):
            tiles[count] = query
            count += 1
    tiles[count] = step.num_rows * group
    step.num_tiles = count


@inlined
def key_range(op: Record, step: Record, row: int) -> tuple[int, int]:
    split, end = ints(step.input_lengths)[row] if step.input_lengths else 0, ints(step.positions)[row] + 1
    return (0 if op.over_input else max(end - op.window, split)), (split if op.over_input else end)


@kernel
def attend(op: Record, step: Record, cache: Pointer, tile: int, head: int, scratch: Pointer) -> None:
    """One tile of queries against one key-value head."""
    size, group, positions = step.head_size, step.num_heads // step.num_kv_heads, ints(step.positions)
    start = ints(step.tiles)[tile]
    count = ints(step.tiles)[tile + 1] - start
    first, last = key_range(op, step, start // group)[0], key_range(op, step, (start + count - 1) // group)[1]
    table, final = ints(step.table_starts)[start // group], (last - 1) // LANES
    own_pages, spacing = head_cache(step, cache, op.layer, head), step.block_stride

    query_stride = -(-size // LANES) * LANES
    stride = -(-last // GROUP) * GROUP + LANES  # an odd number of vectors spreads over the sets of the CPU's cache
    spare, sums, mixed = scratch, scratch + LANES, scratch + 2 * LANES
    queries = mixed + TILE_ROWS * LANES
    scores = queries + TILE_ROWS * query_stride

    for index in range(count):
        row, member = divmod(start + index, group)
        x = floats(op.x) + (row * op.x_stride + (head * group + member) * size)
        if op.factors:  # the scores' room is free as yet
            x = multiply_channels(x, head_factors(op, step, QUERY, head), scores, size)
        pages.prepare_query(cache, (x, queries + index * query_stride, size, query_stride))
    for index in range(first // LANES, final + 1):
        page, ahead = (
            own_pages + ints(step.block_tables)[table + index] * spacing,
            own_pages + pages.block_ahead(step, table + index) * spacing,
        )
        pages.score(cache, (count, (step, queries, query_stride, page, scores + index * LANES, stride, ahead)))
    for index in range(count):
        row, member = divmod(start + index, group)
        own = scores + index * stride
        if op.bias:
            bias = floats(op.bias) + ((2 * (head * group + member) + 1) * op.depth - positions[row])
            for at in range(first // LANES * LANES, last, LANES):
                store(own + at, load(own + at) + load(bias + at))
        begin, end = key_range(op, step, row)
        sums[index] = soften(own, first, last, begin, end, op.score_scale)
    shares = pages.prepare_shares(cache, (step, own_pages, table, count, scores, stride, first, last))
    for at in range(0, size, LANES):
        pages.mix(cache, (count, (step, shares, stride, own_pages, table, first, last, at, mixed)))
        for index in range(count):
            row, member = divmod(start + index, group)
            y = floats(op.y) + (row * op.y_stride + (head * group + member) * size + at)
            output = load(mixed + index * LANES) * (np.float32(1) / sums[index])
            if op.factors:
                output *= load(head_factors(op, step, OUTPUT, head) + at)
            store_first(y, output, size - at, spare)


@inlined
def soften(scores: Pointer, first: int, last: int, begin: int, end: int, scale: float) -> float:
    """Turn scores[first:last] into weights, 0 outside [begin, end), and return their sum.

    A key's lane is fixed by its position and the rest add exact zeros, so the tile's range changes no bit.
    """
    peaks = splat(-np.inf)
    for at in range(first // LANES * LANES, last, LANES):
        x = load(scores + at)
        if at < begin or at + LANES > end:
            x = lanes_between(x, begin - at, end - at, -np.inf)
            store(scores + at, x)
        peaks = maximum(x, peaks)
    peak, sums = largest(peaks), splat(0.0)
    for at in range(first // LANES * LANES, last, LANES):
        weights = exp((load(scores + at) - peak) * scale)
        store(scores + at, weights)
        sums += weights
    return total(sums)
