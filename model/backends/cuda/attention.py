"""The kernels that touch the paged cache, which is [block][layer][key or value][head][token][head_size].

A row whose position is negative only pads a bucket, and touches nothing.
"""

import triton
import triton.language as tl

from .launch import Tensor
from .linear import load_weights

BLOCK_SIZE = tl.constexpr(16)
KEYS = tl.constexpr(64)  # attended to at a time
STRANDS = tl.constexpr(8)  # runs of KEYS keys are dealt out to this many sums, by their position
LOWEST = tl.constexpr(-1e30)


@triton.jit
def block_of(blocks: Tensor, table: Tensor, position: Tensor, mask: Tensor) -> Tensor:
    return tl.load(blocks + table + position // BLOCK_SIZE, mask, 0).to(tl.int64)


@triton.jit
def embed(
    out: Tensor,
    token_table: Tensor,
    steps: Tensor,
    position_table: Tensor,
    history: Tensor,
    results: Tensor,  # the previous step's, [sample, RESULT_WORDS]
    tokens: Tensor,
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    RESULT_WORDS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token, position = tl.load(tokens + row), tl.load(positions + row)
    if position >= 0:
        if token < 0:
            token = tl.load(results + (-1 - token) * RESULT_WORDS)
        block = block_of(blocks, tl.load(tables + row), position, True)
        tl.store(history + block * BLOCK_SIZE + position % BLOCK_SIZE, token)
        at = tl.arange(0, PADDED)
        x = load_weights(token_table, steps, token, at, at < WIDTH, WIDTH).to(tl.float32)
        if position_table is not None:
            x += tl.load(position_table + position * WIDTH + at, at < WIDTH)
        tl.store(out + row * OUT_STRIDE + at, x, at < WIDTH)


@triton.jit
def norm_heads(
    own: Tensor,
    other: Tensor,
    at: Tensor,
    partner: Tensor,
    scale: Tensor,
    shift: Tensor,
    epsilon: Tensor,
    SIZE: tl.constexpr,
) -> Tensor:
    """Norm each head, if there is a `scale`. `other` holds the same heads in the order of `partner`."""
    if scale is not None:
        if shift is not None:
            mean = tl.sum(own, 1, keep_dims=True) / SIZE
            own, other = tl.where(at < SIZE, own - mean, 0.0), other - mean
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= factor * tl.load(scale + at, at < SIZE, 0.0)
        other *= factor * tl.load(scale + partner)
        if shift is not None:
            own += tl.load(shift + at, at < SIZE, 0.0)
            other += tl.load(shift + partner)
    return own, other


@triton.jit
def rotate_and_store(
    out: Tensor,
    x: Tensor,
    cache: Tensor,  # this layer's, in block 0
    rotations: Tensor,
    query_scale: Tensor,
    query_shift: Tensor,
    key_scale: Tensor,
    key_shift: Tensor,
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,
    query_epsilon: float,
    key_epsilon: float,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One row and key-value head. The tile's members are its queries and then its key."""
    row, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row)
    if position >= 0:
        member, at = tl.arange(0, MEMBERS)[:, None], tl.arange(0, PADDED)[None, :]
        is_query, in_head = member < GROUP, at < SIZE
        inside, partner = (member <= GROUP) & in_head, (at + SIZE // 2) % SIZE
        x += row * X_STRIDE
        start = tl.where(is_query, head * GROUP + member, KV_HEADS * GROUP + head) * SIZE
        own, other = tl.load(x + start + at, inside, 0.0), tl.load(x + start + partner, inside, 0.0)
        queries, other_queries = norm_heads(own, other, at, partner, query_scale, query_shift, query_epsilon, SIZE)
        key, other_key = norm_heads(own, other, at, partner, key_scale, key_shift, key_epsilon, SIZE)
        own, other = tl.where(is_query, queries, key), tl.where(is_query, other_queries, other_key)
        if rotations is not None:
            angles = rotations + position * SIZE + at % (SIZE // 2)
            own = own * tl.load(angles) + tl.where(at < SIZE // 2, -other, other) * tl.load(angles + SIZE // 2)
        tl.store(out + row * OUT_STRIDE + start + at, own, is_query & in_head)

        block = block_of(blocks, tl.load(tables + row), position, True)
        slot = cache + block * BLOCK_STRIDE + (head * BLOCK_SIZE + position % BLOCK_SIZE) * SIZE + at
        tl.store(tl.broadcast_to(slot, (MEMBERS, PADDED)), own, (member == GROUP) & in_head)
        value = tl.load(x + (KV_HEADS * (GROUP + 1) + head) * SIZE + at, in_head)
        tl.store(slot + KV_HEADS * BLOCK_SIZE * SIZE, value, in_head)


@triton.jit
def merge(peak: Tensor, total: Tensor, mixed: Tensor, new_peak: Tensor, new_total: Tensor, new_mixed: Tensor) -> Tensor:
    """Join two partial softmaxes. An empty one leaves the other's bits as they are."""
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, total * old + new_total * new, mixed * old[:, None] + new_mixed * new[:, None]


@triton.jit(do_not_specialize=["num_rows", "window"])
def attend(
    out: Tensor,
    x: Tensor,
    cache: Tensor,
    partials: Tensor,  # if given, each strand has a program of its own, and the last to finish joins them
    arrivals: Tensor,
    input_lengths: Tensor,  # or None if the model has no encoder
    bias: Tensor,  # [head, 2 * window], or None
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,
    num_rows: int,
    window: int,
    scale: float,  # times log2(e)
    STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    OVER_INPUT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Flash attention for prompts and decoding alike. A tile is a few neighbouring rows times a group's heads."""
    TOKENS: tl.constexpr = QUERIES // GROUP
    row, head = tl.program_id(0), tl.program_id(1)
    position, table = tl.load(positions + row), tl.load(tables + row)
    starts_sequence = tl.load(tables + row - 1, row > 0, -1) != table
    if (position < 0) | ((position % TOKENS != 0) & ~starts_sequence):  # an earlier row's tile has this one
        return
    query, at = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    rows, ends = row + query // GROUP, position + query // GROUP + 1
    valid = (query // GROUP < TOKENS - position % TOKENS) & (rows < num_rows)
    valid &= (tl.load(tables + rows, valid, -1) == table) & (tl.load(positions + rows, valid, -1) >= 0)
    if bias is not None:
        bias += ((2 * (head * GROUP + query % GROUP) + 1) * window - tl.where(valid, ends - 1, 0))[:, None]
    begins = tl.maximum(ends - window, 0 if input_lengths is None else tl.load(input_lengths + row))
    if OVER_INPUT:
        begins, ends = tl.zeros_like(ends), tl.zeros_like(ends) + tl.load(input_lengths + row)
    first, last = tl.min(begins), tl.max(tl.where(valid, ends, 0))
    places = (rows * STRIDE + (head * GROUP + query % GROUP) * SIZE)[:, None] + at
    inside = valid[:, None] & (at < SIZE)
    queries = tl.load(x + places, inside, 0.0)
    cache += head * BLOCK_SIZE * SIZE + at

    num_strands = tl.minimum(tl.cdiv(last, KEYS), STRANDS)
    peak, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, PADDED), tl.float32)
    if partials is None:
        for strand in range(num_strands):
            strand_peak, strand_total, strand_mixed = attend_strand(
                queries,
                cache,
                blocks,
                table,
                strand,
                first,
                last,
                begins,
                ends,
                bias,
                scale,
                BLOCK_STRIDE,
                KV_HEADS,
                SIZE,
            )
            peak, total, mixed = merge(peak, total, mixed, strand_peak, strand_total, strand_mixed)
        tl.store(out + places, mixed / total[:, None], inside)
    elif tl.program_id(2) < num_strands:
        own = tl.program_id(2)
        own_peak, own_total, own_mixed = attend_strand(
            queries, cache, blocks, table, own, first, last, begins, ends, bias, scale, BLOCK_STRIDE, KV_HEADS, SIZE
        )
        RECORD: tl.constexpr = PADDED + 16
        records = partials + ((row * KV_HEADS + head) * STRANDS * QUERIES + query) * RECORD
        record = records + own * QUERIES * RECORD
        tl.store(record[:, None] + at, own_mixed, inside)
        tl.store(record + PADDED, own_peak)
        tl.store(record + PADDED + 1, own_total)
        tl.debug_barrier()  # every thread's stores come before the count
        if tl.atomic_add(arrivals + row * KV_HEADS + head, 1) == num_strands - 1:
            tl.store(arrivals + row * KV_HEADS + head, 0)
            for strand in range(num_strands):
                other = records + strand * QUERIES * RECORD
                strand_mixed = tl.load(other[:, None] + at, inside, 0.0, cache_modifier=".cg")
                strand_peak = tl.load(other + PADDED, cache_modifier=".cg")
                strand_total = tl.load(other + PADDED + 1, cache_modifier=".cg")
                peak, total, mixed = merge(peak, total, mixed, strand_peak, strand_total, strand_mixed)
            tl.store(out + places, mixed / total[:, None], inside)


@triton.jit
def attend_strand(
    queries: Tensor,
    cache: Tensor,  # [1, PADDED] pointers
    blocks: Tensor,
    table: Tensor,
    strand: Tensor,
    first: Tensor,
    last: Tensor,
    begins: Tensor,
    ends: Tensor,
    bias: Tensor,
    scale: Tensor,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> Tensor:
    """A partial softmax over one strand's keys. Keys that a query cannot see change none of its bits."""
    peak, total = tl.full(ends.shape, LOWEST, tl.float32), tl.zeros(ends.shape, tl.float32)
    mixed, in_head = tl.zeros(queries.shape, tl.float32), tl.arange(0, queries.shape[1])[None, :] < SIZE
    for start in range(first // (STRANDS * KEYS) * STRANDS * KEYS + strand * KEYS, last, STRANDS * KEYS):
        keys = start + tl.arange(0, KEYS)
        stored = (keys >= first) & (keys < last)  # other slots may hold NaN
        slots = cache + (block_of(blocks, table, keys, stored) * BLOCK_STRIDE + keys % BLOCK_SIZE * SIZE)[:, None]
        inside = stored[:, None] & in_head
        scores = tl.dot(queries, tl.trans(tl.load(slots, inside, 0.0)), input_precision="ieee")
        if bias is not None:
            scores += tl.load(bias + keys[None, :], stored[None, :], 0.0)
        visible = (keys[None, :] < ends[:, None]) & (keys[None, :] >= begins[:, None])
        scores = tl.where(visible, scores * scale, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        values = tl.load(slots + KV_HEADS * BLOCK_SIZE * SIZE, inside, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee")
        peak, total = top, total * kept + tl.sum(weights, 1)
    return peak, total, mixed
