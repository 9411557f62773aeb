"""How large each layer is in this back end's cache, and where its pages lie."""

from dataclasses import replace

from ...program.ops import AttentionSpec, Convolve, Recurrent
from ...program.program import Program
from ..cache import Cache, CacheLayout
from .kernels import convolution, delta_rule
from .kernels.pages import PageLayout, page_layout
from .simd.pointers import Pointer
from .simd.target import LANES

ITEM_SIZE = 4


def cache_layout(program: Program, context: int, in_integers: bool) -> CacheLayout:
    def page_size(spec: AttentionSpec) -> int:
        return page_layout(spec.head_size, in_integers).page_size

    def layer_size(spec: AttentionSpec) -> int:
        return spec.num_kv_heads * page_size(spec)

    layout = CacheLayout.of(program, context, LANES, ITEM_SIZE, layer_size, state_size)

    def padding(slides: bool) -> int:
        """An odd number of pages to a block spreads a head's pages over the sets of the CPU's cache."""
        places = zip(program.cache_layers, layout.layers, strict=True)
        specs = [spec for spec, place in places if place.slides == slides]
        return page_size(specs[0]) if specs and sum(spec.num_kv_heads for spec in specs) % 2 == 0 else 0

    block_stride = layout.block_stride + padding(slides=False)
    return replace(layout, block_stride=block_stride, window_stride=layout.window_stride + padding(slides=True))


def state_size(op: Recurrent) -> int:
    if isinstance(op, Convolve):
        return convolution.state_size(len(op.taps), op.x.width)
    return op.spec.num_value_heads * delta_rule.head_state_size(op.spec.key_size, op.spec.value_size)


def start_of(cache: Cache) -> Pointer:
    """The kernels' one pointer to the keys and values. They find the window blocks from it too."""
    start = Pointer.to(cache.blocks if cache.blocks.numel() else cache.window_blocks)
    start.owner = cache
    return start


def page_layouts(program: Program, layout: CacheLayout, cache: Cache, in_integers: bool) -> list[PageLayout]:
    layouts = []
    for spec, place in zip(program.cache_layers, layout.layers, strict=True):
        own = cache.layer(place)
        layer_at = (own.data_ptr() - start_of(cache).address) // ITEM_SIZE
        pages = page_layout(spec.head_size, in_integers)
        layouts.append(replace(pages, layer_at=layer_at, block_stride=own.stride(0), slides=place.slides))
    return layouts
