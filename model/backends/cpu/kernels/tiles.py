"""A tile: a few rows times one panel, with the sums in registers. Here it is in floats; integers.py has the usual one.

A panel is [depth][LANES]. Each output is one chain of multiply-adds in order of depth, whatever
the tile's shape, so a row's bits do not depend on the rows beside it.
"""

from functools import partial
from typing import Any

from ..jit import inlined, kernel
from ..simd.pointers import Floats, prefetch
from ..simd.target import LANES, TILE_ROWS
from ..simd.tiles import accumulate, store_tile, zeros
from ..simd.vectors import load

STRIP = 2 * LANES  # weights are packed two panels at a time
RowCount = tuple[bool, ...]  # only its length counts, which is known when a kernel is compiled


def for_rows_up_to(most_rows: int, body: Any) -> Any:
    """Compile `body(panel, rows: RowCount, ...)` for each count of rows. The result takes `rows` as an int."""

    def covering(least: int, most: int) -> Any:
        if least == most:
            row_count = (True,) * least
            return inlined(lambda panel, rows, *others: body(panel, row_count, *others))
        middle = (least + most) // 2
        few = covering(least, middle)
        many = covering(middle + 1, most)

        @inlined
        def bisect(panel: Any, rows: int, *others: Any) -> None:
            if rows <= middle:
                few(panel, rows, *others)
            else:
                many(panel, rows, *others)

        return bisect

    return covering(1, most_rows)


for_any_rows = partial(for_rows_up_to, TILE_ROWS)


@for_any_rows
@kernel
def multiply(
    panel: Floats,
    rows: RowCount,
    depth: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    ahead: Floats,
    pace: int,
) -> None:
    """y = x @ panel. Meanwhile it prefetches from `ahead` on, `pace` elements for each step of depth."""
    sums = zeros(rows)
    for k in range(depth):
        prefetch(ahead + k * pace)
        sums = accumulate(sums, x + k, x_stride, load(panel + k * LANES))
    store_tile(y, y_stride, sums)
