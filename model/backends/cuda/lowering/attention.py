"""The launches of Store and Attend."""

from functools import cache

import torch
from triton import cdiv, next_power_of_2

from ....program.ops import Attend, Norm, Store
from ....program.program import Program
from ..kernels import attention, store
from ..launch import Launch
from ..memory import Memory
from ..tasks import NUM_PARTIALS
from ..tiles import Tiling, channels_of
from .arguments import Arguments, matrices, norm_arguments, step_inputs

NO_WINDOW = 2**30
NARROW_PROGRAMS = 2  # that a processor runs at once


class AttentionLowering:
    def __init__(self, memory: Memory, tiling: Tiling) -> None:
        self.memory = memory
        self.tiling = tiling
        self.planner = tiling.planner([op.spec for op in memory.program.attentions], memory.capacity.max_rows)
        self.head_norm = cache(Norm.for_each_of)  # so that every bucket's launch has the same vectors

    def store(self, op: Store, num_rows: int) -> Launch:
        memory = self.memory
        spec = op.spec
        query_norm = spec.query_norm and self.head_norm(spec.query_norm, spec.num_heads)
        key_norm = spec.key_norm and self.head_norm(spec.key_norm, spec.num_kv_heads)
        value_norm = spec.value_norm and self.head_norm(spec.value_norm, spec.num_kv_heads)
        return Launch(
            store.rotate_and_store,
            (num_rows, spec.num_kv_heads),
            **matrices(memory, out=op.out, queries=op.queries, keys=op.keys, values=op.values),
            positions=self._input(op, "positions"),
            **step_inputs(memory, "table_starts"),
            **self._cache_layer(op),
            **norm_arguments(memory, query_norm, "query_norm"),
            **norm_arguments(memory, key_norm, "key_norm"),
            **norm_arguments(memory, value_norm, "value_norm"),
            rotations=spec.rope and memory.rotations(spec.rope),
            query_growth=spec.query_growth and memory.query_growth(spec.query_growth),
            ROPE_WIDTH=spec.rope.width if spec.rope else 0,
            INTERLEAVED=spec.rope is not None and spec.rope.interleaved,
            PADDED_GROUP=next_power_of_2(spec.group_size),
            PADDED=next_power_of_2(spec.head_size),
        )

    def attend(self, op: Attend, num_rows: int) -> list[Launch]:
        """A launch has programs enough for its likely tiles, and for the card. They share out the step's tasks."""
        planner = self.planner
        to_fill_card = self.tiling.card.num_processors // op.spec.num_kv_heads
        num_narrow = max(min(num_rows, self.memory.capacity.max_samples), NARROW_PROGRAMS * to_fill_card)
        launches = [self._attend(op, "narrow_tasks", planner.narrow_rows, num_narrow)]
        if planner.has_wide_tiles(num_rows):
            num_wide = max(cdiv(num_rows, planner.wide_rows), to_fill_card)
            launches.append(self._attend(op, "wide_tasks", planner.wide_rows, num_wide))
        return launches

    def _attend(self, op: Attend, task_range: str, tile_rows: int, num_programs: int) -> Launch:
        memory = self.memory
        spec = op.spec
        tile = self.tiling.attention(spec, tile_rows, memory.cache_dtype.itemsize)
        return Launch(
            attention.attend,
            (num_programs, spec.num_kv_heads),
            **matrices(memory, out=op.out, queries=op.queries),
            **self._cache_layer(op),
            partials=memory.workspace("partials", floats_of_partials(memory.program), dtype=torch.float32),
            arrivals=memory.workspace("arrivals", memory.capacity.max_rows, spec.num_kv_heads, dtype=torch.int32),
            position_bias=memory.on_card(spec.position_bias),
            BIAS_STRIDE=0 if spec.position_bias is None else spec.position_bias.shape[1],
            sinks=memory.on_card(spec.sinks),
            input_lengths=memory.inputs["input_lengths"] if memory.program.encoder else None,
            task_range=self._input(op, task_range),
            window=min(spec.window or NO_WINDOW, NO_WINDOW),
            scale=float(spec.scale),
            SOFT_CAP=float(spec.soft_cap) if spec.soft_cap else None,
            OVER_INPUT=op.over_input,
            PADDED=tile.channels,
            TILE_ROWS=tile_rows,
            TILE_QUERIES=tile.queries,
            TILE_KEYS=tile.keys,
            num_stages=tile.num_stages,
            num_warps=tile.num_warps,
        )

    def _input(self, op: Store | Attend, name: str) -> torch.Tensor:
        return self.memory.inputs[f"sample_{name}" if op.out.selected else name]

    def _cache_layer(self, op: Store | Attend) -> Arguments:
        memory = self.memory
        place = memory.cache_layout.layers[op.layer]
        layer = memory.cache.layer(place)
        return step_inputs(memory, "block_tables") | {
            "tables_at": memory.inputs["window_tables_at"] if place.slides else None,
            "cache": layer[0],
            "BLOCK_STRIDE": layer.stride(0),
            "KV_HEADS": op.spec.num_kv_heads,
            "GROUP_SIZE": op.spec.group_size,
            "HEAD_SIZE": op.spec.head_size,
        }


def floats_of_partials(program: Program) -> int:
    specs = [op.spec for op in program.attentions]
    sizes = [spec.num_heads * (channels_of(spec) + attention.PARTIAL_TAIL.value) for spec in specs]
    return NUM_PARTIALS * max(sizes, default=0)
