"""A cache for each kind of layer: blocks for full attention, window blocks for sliding layers, and states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from ..arithmetic import round_up
from ..batch import Batch, Capacity
from ..program.ops import AttentionSpec, Recurrent
from ..program.program import Program

STATE_ALIGNMENT = 32  # floats


class LayerPlace(NamedTuple):
    slides: bool  # whether it is in the window blocks
    span: slice  # within one


@dataclass(frozen=True)
class CacheLayout:
    """Where each layer lies. Sizes are in numbers: of `item_size` bytes in a block, and float32s in a state."""

    block_size: int  # in tokens
    item_size: int
    window: int  # the widest in the window blocks, or 0
    layers: list[LayerPlace]
    states: dict[Recurrent, slice]
    block_stride: int
    window_stride: int
    state_stride: int

    @staticmethod
    def of(
        program: Program,
        context: int,
        block_size: int,
        item_size: int,
        layer_size: Callable[[AttentionSpec], int] | None = None,
        state_size: Callable[[Recurrent], int] = lambda op: prod(op.state_shape),
    ) -> CacheLayout:
        """Unless a back end gives its own sizes, nothing is padded. A window that covers the context is none."""
        layers = []
        strides = {False: 0, True: 0}
        window = 0
        for spec in program.cache_layers:
            slides = spec.window is not None and spec.window < context
            if slides:
                window = max(window, spec.window or 0)
            start = strides[slides]
            strides[slides] += layer_size(spec) if layer_size else 2 * block_size * spec.kv_width
            layers.append(LayerPlace(slides, slice(start, strides[slides])))

        states = {}
        state_stride = 0
        for op in program.recurrences:
            states[op] = slice(state_stride, state_stride + state_size(op))
            state_stride += round_up(max(state_size(op), 1), STATE_ALIGNMENT)
        return CacheLayout(block_size, item_size, window, layers, states, strides[False], strides[True], state_stride)


class Cache(NamedTuple):
    """Tensors or arrays, with a row for each block or slot."""

    blocks: Any
    window_blocks: Any
    states: Any
    history: Any  # int32: the token at each place in a block

    @staticmethod
    def allocate(
        layout: CacheLayout, capacity: Capacity, dtype: torch.dtype, empty: Callable[[int, torch.dtype], torch.Tensor]
    ) -> Cache:
        def rows(count: int, width: int, dtype: torch.dtype) -> torch.Tensor:
            return empty(max(count * width, 1), dtype)[: count * width].view(count, width)

        return Cache(
            blocks=rows(capacity.num_blocks, layout.block_stride, dtype),
            window_blocks=rows(capacity.num_window_blocks, layout.window_stride, dtype),
            states=rows(capacity.num_states, layout.state_stride, torch.float32),
            history=rows(capacity.num_blocks, layout.block_size, torch.int32),
        )

    def layer(self, place: LayerPlace) -> Any:
        """[block, the layer's numbers]"""
        return (self.window_blocks if place.slides else self.blocks)[:, place.span]

    def make_copies(self, batch: Batch) -> None:
        for source, target in batch.copies:
            self.blocks[target] = self.blocks[source]
            self.history[target] = self.history[source]
        for source, target in batch.window_copies:
            self.window_blocks[target] = self.window_blocks[source]
        for source, target in batch.state_copies:
            self.states[target] = self.states[source]
