"""The inner loops of every product: a few rows times one panel, with the sums in registers.

A panel is [depth][LANES]. Each output is one chain of multiply-adds in order of depth, whatever
the tile's shape, so a row's bits do not depend on the rows beside it.
"""

from typing import Any

from redpoll.model.backends.cpu.jit import inlined, kernel
from redpoll.model.backends.cpu.simd import LANES, TILE_ROWS, Pointer, accumulate, load, prefetch, store_tile, zeros

Tile = Any


def for_any_rows(body: Any, most: int = TILE_ROWS) -> Any:
    """Turn `body(tile, *arguments)` into `function(rows, arguments)`, compiled once for each count of rows."""

    def covering(low: int, high: int) -> Any:
        if low == high:
            return inlined(lambda rows, arguments: body(zeros(low), *arguments))
        middle = (low + high) // 2
        few, many = covering(low, middle), covering(middle + 1, high)
        return inlined(lambda rows, arguments: few(rows, arguments) if rows <= middle else many(rows, arguments))

    return covering(1, most)


@kernel
def _multiply(
    sums: Tile,
    x: Pointer,
    stride: int,
    panel: Pointer,
    depth: int,
    y: Pointer,
    y_stride: int,
    ahead: Pointer,
    pace: int,
) -> None:
    """y = x @ panel. Meanwhile it prefetches from `ahead` on, `pace` elements for each step of depth."""
    for k in range(depth):
        prefetch(ahead + k * pace)
        sums = accumulate(sums, x + k, stride, load(panel + k * LANES))
    store_tile(y, y_stride, sums)


@kernel
def _multiply_two(left: Tile, x: Pointer, stride: int, panels: Pointer, depth: int, y: Pointer, ahead: Pointer) -> None:
    """Two panels at once: with few rows, one panel has too few chains to hide a multiply-add's latency."""
    right = left
    for k in range(depth):
        prefetch(ahead + 2 * k * LANES)
        prefetch(ahead + (2 * k + 1) * LANES)
        left = accumulate(left, x + k, stride, load(panels + k * LANES))
        right = accumulate(right, x + k, stride, load(panels + (depth + k) * LANES))
    store_tile(y, 2 * LANES, left)
    store_tile(y + LANES, 2 * LANES, right)


@kernel
def _multiply_paged(
    sums: Tile,
    x: Pointer,
    stride: int,
    pages: Pointer,
    blocks: Pointer,
    spacing: int,
    first: int,
    last: int,
    y: Pointer,
) -> None:
    """y = x[:, first:last] @ panel[first:last], where each cache block holds LANES steps of the panel's depth."""
    final = (last - 1) // LANES
    for index in range(first // LANES, final + 1):
        page, ahead = pages + blocks[index] * spacing, pages + blocks[min(index + 2, final)] * spacing
        start = index * LANES
        for k in range(max(first - start, 0), min(last - start, LANES)):
            prefetch(ahead + k * LANES)
            sums = accumulate(sums, x + (start + k), stride, load(page + k * LANES))
    store_tile(y, LANES, sums)


FEW_ROWS = 2
multiply = for_any_rows(_multiply)
multiply_two = for_any_rows(_multiply_two, FEW_ROWS)
multiply_paged = for_any_rows(_multiply_paged)
