"""A tile: a few rows times one panel, with the sums in registers. Here it is in floats; integers.py has the usual one.

A panel is [depth][LANES]. Each output is one chain of multiply-adds in order of depth, whatever
the tile's shape, so a row's bits do not depend on the rows beside it.
"""

from typing import Any

from .jit import inlined, kernel
from .simd import LANES, TILE_ROWS, Pointer, accumulate, load, prefetch, store_tile, zeros

STRIP = 2 * LANES  # weights are packed two panels at a time
Rows = tuple[bool, ...]  # only its length counts, which is known when a kernel is compiled


def for_any_rows(body: Any) -> Any:
    """Turn `body(rows, *arguments)` into `function(count, arguments)`, compiled once for each count of rows."""

    def covering(low: int, high: int) -> Any:
        if low == high:
            shape = (True,) * low
            return inlined(lambda rows, arguments: body(shape, *arguments))
        middle = (low + high) // 2
        few, many = covering(low, middle), covering(middle + 1, high)
        return inlined(lambda rows, arguments: few(rows, arguments) if rows <= middle else many(rows, arguments))

    return covering(1, TILE_ROWS)


@kernel
def _multiply(
    rows: Rows,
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
    sums = zeros(rows)
    for k in range(depth):
        prefetch(ahead + k * pace)
        sums = accumulate(sums, x + k, stride, load(panel + k * LANES))
    store_tile(y, y_stride, sums)


multiply = for_any_rows(_multiply)
