"""Where each layer's pages lie in a block of the cache."""

from dataclasses import replace

from ...program.program import Program
from .kernels.pages import PageLayout, page_layout


def block_layout(program: Program, in_integers: bool) -> tuple[list[PageLayout], int]:
    """Each layer's layout, and the size of a block in units of four bytes."""
    layouts = []
    block_stride = 0
    for spec in program.cache_layers:
        layout = replace(page_layout(spec.head_size, in_integers), layer_at=block_stride)
        layouts.append(layout)
        block_stride += spec.num_kv_heads * layout.page_size
    # An odd number of pages to a block spreads a head's pages over the sets of the CPU's cache.
    if sum(spec.num_kv_heads for spec in program.cache_layers) % 2 == 0:
        block_stride += layouts[0].page_size if layouts else 1
    return [replace(layout, block_stride=block_stride) for layout in layouts], block_stride
