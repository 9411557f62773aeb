"""Norm and rotate a row's queries and keys, and put its keys and values in the cache.

One layer's part of a block of the cache is [key or value][head][token][HEAD_SIZE].
"""

import triton
import triton.language as tl

from .functions import BLOCK_SIZE, Tensor, block_of


@triton.jit
def norm_and_rotate(
    x: Tensor,
    heads: Tensor,  # [head, 1]
    in_heads: Tensor,
    norm_scale: Tensor,  # [head, HEAD_SIZE], or None
    norm_shift: Tensor,
    norm_epsilon: Tensor,
    rotations: Tensor,  # this position's cosines and then its sines, or None
    ROPE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> Tensor:
    """[head, PADDED]. Each channel's partner in RoPE is loaded and normed beside it, so that none changes lanes."""
    channels = tl.arange(0, PADDED)[None, :]
    inside = in_heads & (channels < HEAD_SIZE)
    is_rotated = channels < ROPE_WIDTH
    NUM_PAIRS: tl.constexpr = ROPE_WIDTH // 2
    if INTERLEAVED:
        is_first = channels % 2 == 0
        pairs = channels // 2
        partners = channels ^ 1
    else:
        is_first = channels < NUM_PAIRS
        pairs = tl.where(is_first, channels, channels - NUM_PAIRS)
        partners = tl.where(is_first, channels + NUM_PAIRS, pairs)
    own_places = heads * HEAD_SIZE + channels
    partner_places = heads * HEAD_SIZE + partners
    has_partner = in_heads & is_rotated
    own = tl.load(x + own_places, inside, 0.0)
    partner = tl.load(x + partner_places, has_partner, 0.0)

    if norm_scale is not None:
        if norm_shift is not None:
            mean = tl.sum(own, 1, keep_dims=True) / HEAD_SIZE
            own = tl.where(inside, own - mean, 0.0)
            partner -= mean
        inverse_deviation = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_SIZE + norm_epsilon)
        own *= inverse_deviation * tl.load(norm_scale + own_places, inside, 0.0)
        partner *= inverse_deviation * tl.load(norm_scale + partner_places, has_partner, 0.0)
        if norm_shift is not None:
            own += tl.load(norm_shift + own_places, inside, 0.0)
            partner += tl.load(norm_shift + partner_places, has_partner, 0.0)

    if rotations is not None:
        cos = tl.load(rotations + pairs, is_rotated, 1.0)
        sin = tl.load(rotations + NUM_PAIRS + pairs, is_rotated, 0.0)
        own = own * cos + tl.where(is_first, -partner, partner) * sin
    return own


@triton.jit
def rotate_and_store(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,  # or None, if the layer reads another's cache
    values: Tensor,
    cache: Tensor,  # this layer's part of block 0
    rotations: Tensor,  # [position, ROPE_WIDTH], or None
    query_growth: Tensor,  # a factor for each position, or None
    query_norm_scale: Tensor,
    query_norm_shift: Tensor,
    key_norm_scale: Tensor,
    key_norm_shift: Tensor,
    value_norm_scale: Tensor,
    value_norm_shift: Tensor,
    positions: Tensor,
    table_starts: Tensor,
    block_tables: Tensor,
    tables_at: Tensor,  # where the window tables start among those, or None if the layer does not slide
    query_norm_epsilon: float,
    key_norm_epsilon: float,
    value_norm_epsilon: float,
    OUT_STRIDE: tl.constexpr,
    QUERIES_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program has one key-value head of one row, and the queries that share it."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    position = tl.load(positions + row)
    if position < 0:
        return
    if rotations is not None:
        rotations += position * ROPE_WIDTH
    channels = tl.arange(0, PADDED)[None, :]
    in_head = channels < HEAD_SIZE
    members = tl.arange(0, PADDED_GROUP)[:, None]
    in_group = members < GROUP_SIZE
    query_heads = kv_head * GROUP_SIZE + members
    key_heads = tl.full((1, 1), kv_head, tl.int32)

    # All the loads come before the first store, so that they wait for memory together.
    rotated_queries = norm_and_rotate(
        queries + row * QUERIES_STRIDE,
        query_heads,
        in_group,
        query_norm_scale,
        query_norm_shift,
        query_norm_epsilon,
        rotations,
        ROPE_WIDTH,
        INTERLEAVED,
        HEAD_SIZE,
        PADDED,
    )
    if query_growth is not None:
        rotated_queries *= tl.load(query_growth + position)
    if keys is not None:
        key = norm_and_rotate(
            keys + row * KEYS_STRIDE,
            key_heads,
            key_heads < KV_HEADS,
            key_norm_scale,
            key_norm_shift,
            key_norm_epsilon,
            rotations,
            ROPE_WIDTH,
            INTERLEAVED,
            HEAD_SIZE,
            PADDED,
        )
        value = norm_and_rotate(
            values + row * VALUES_STRIDE,
            key_heads,
            key_heads < KV_HEADS,
            value_norm_scale,
            value_norm_shift,
            value_norm_epsilon,
            rotations=None,
            ROPE_WIDTH=0,
            INTERLEAVED=False,
            HEAD_SIZE=HEAD_SIZE,
            PADDED=PADDED,
        )
        if tables_at is not None:
            block_tables += tl.load(tables_at)
        block = block_of(block_tables + tl.load(table_starts + row), position, True)
        slot = cache + block * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE + channels
        tl.store(slot, key, in_head)
        tl.store(slot + KV_HEADS * BLOCK_SIZE * HEAD_SIZE, value, in_head)
    tl.store(out + row * OUT_STRIDE + query_heads * HEAD_SIZE + channels, rotated_queries, in_group & in_head)
