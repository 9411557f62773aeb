"""How large a tile each kernel takes, by the card and the shapes."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ...program.ops import AttentionSpec
from .launch import AMPERE, Card

SMALLEST = 16  # side of a tl.dot
SHARED_SHARE = 0.7  # of a program's shared memory, that the pipeline's stages may take
BUSY_SHARE = 0.9  # of the card's processors, that a launch should have a program for


class ProductTile(NamedTuple):
    rows: int
    columns: int
    step: int  # along the depth
    num_stages: int
    num_warps: int


def product_tile(card: Card, rows: int, width: int, gated: bool, x_size: int, weight_size: int) -> ProductTile:
    """Depth is never split between programs, so every tile adds an output's terms in the same order.

    The sizes are an element's, in bytes.
    """
    num_halves = 2 if gated else 1
    if rows <= 2 * SMALLEST or card.capability < AMPERE:  # bound by memory: narrow tiles, with many loads in flight
        tile_rows = SMALLEST
        columns = 64 // num_halves
        narrowest = SMALLEST
        step = 256 if card.capability >= AMPERE else 32
    else:
        tile_rows = 64 if rows <= 512 else 128
        columns = 128 // num_halves
        narrowest = 2 * SMALLEST
        step = 64

    while columns > narrowest and cdiv(width, columns) * cdiv(rows, tile_rows) < BUSY_SHARE * card.num_processors:
        columns //= 2
    bytes_per_depth = tile_rows * x_size + num_halves * columns * weight_size
    budget = int(SHARED_SHARE * card.shared_bytes)
    while step > SMALLEST and 3 * step * bytes_per_depth > budget:
        step //= 2
    num_stages = min(budget // (step * bytes_per_depth), 4)
    return ProductTile(tile_rows, columns, step, num_stages, num_warps=8 if tile_rows == 128 else 4)


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    channels: int  # the head's size, padded
    num_stages: int


def attention_tile(card: Card, spec: AttentionSpec, item_size: int) -> AttentionTile:
    """It must not depend on the rows in a step, because the number of keys decides the order of sums."""
    channels = max(SMALLEST, next_power_of_2(spec.head_size))
    keys = 64
    while keys > SMALLEST and keys * channels * item_size > card.shared_bytes // 2:
        keys //= 2
    stage_bytes = 2 * keys * channels * item_size  # of keys and values
    num_stages = 2 if 3 * stage_bytes < card.shared_bytes else 1
    return AttentionTile(max(SMALLEST, next_power_of_2(spec.group_size)), keys, channels, num_stages)
