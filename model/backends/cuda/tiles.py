"""How large a tile each kernel takes, by the card and the shapes. No choice here may change a bit of any result."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from ...arithmetic import round_up
from ...program.ops import AttentionSpec
from .coding import RUN, SLICE, Coding
from .launch import AMPERE, HOPPER, INTERPRETER, Card
from .tasks import NUM_PARTIALS, TaskPlanner

SMALLEST = 16  # side of a tl.dot
STEP = 64  # along the depth, in a large tile
BUSY_SHARE = 0.9  # of the card's processors, that a launch should have a program for
SHARED_SHARE = 0.9  # of a program's shared memory, that the pipeline's stages may take
LARGE_SHARED_BYTES = 160 << 10  # as on an A100 or H100. Other cards have 99 KiB or less
WARP_THREADS = 32
WIDE_LOAD_BYTES = 4 * WARP_THREADS * 16  # by four warps
STAGE_BYTES = 24 << 10  # with a few of these in flight, a processor takes its share of the memory's bandwidth


class ProductShape(NamedTuple):
    rows: int  # of each expert, on average, if there are several
    width: int
    depth: int
    gated: bool
    x_size: int  # of an element, in bytes
    coding: Coding | None
    num_experts: int = 1  # that are likely to be chosen

    @property
    def least_step(self) -> int:
        return max(STEP, self.coding.unit_size) if self.coding else STEP


class ProductTile(NamedTuple):
    rows: int
    columns: int  # of the output, so a gated product reads twice as many
    step: int  # along the depth
    num_stages: int
    num_warps: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    channels: int  # the head's size, padded
    num_stages: int
    num_warps: int


@dataclass(frozen=True)
class Tiling:
    card: Card
    dtype: torch.dtype  # of the products' operands
    is_safe: bool = False  # whether every bucket runs the very same compiled kernels, with the smallest tiles

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. The interpreter takes their tiles, so that those are what the tests run."""
        return self.card == INTERPRETER or (self.card.capability >= AMPERE and self.dtype != torch.float32)

    def product(self, shape: ProductShape) -> ProductTile:
        """Depth is never split between programs, so every tile adds an output's terms in the same order."""
        if self.is_safe:
            shape = shape._replace(rows=1, num_experts=1)
        rows, columns = self._product_sides(shape)
        weight_columns = 2 * columns if shape.gated else columns
        weight_size = shape.coding.bytes_in_flight if shape.coding else self.dtype.itemsize
        bytes_per_depth = rows * shape.x_size + int(weight_columns * weight_size)

        step = self._product_step(shape, min(rows, weight_columns), bytes_per_depth)
        budget = int(SHARED_SHARE * self.card.shared_bytes)
        if shape.coding:  # they may go through shared memory again, once they are unpacked
            budget -= step * weight_columns * self.dtype.itemsize
        num_stages = max(1, min(budget // (step * bytes_per_depth), 4))
        num_warps = 8 if rows * weight_columns * step >= 128 * 128 * 64 else 4
        if shape.coding:  # each thread unpacks whole slices
            num_warps = min(num_warps, weight_columns * step // (SLICE * WARP_THREADS))
        return ProductTile(rows, columns, step, num_stages, num_warps)

    def _product_step(self, shape: ProductShape, shorter_side: int, bytes_per_depth: int) -> int:
        if not self.has_tensor_cores:
            # A trip is unrolled in full, so it is the shortest in which every thread has a wide load.
            return RUN if shape.coding else max(SMALLEST, WIDE_LOAD_BYTES // (shorter_side * self.dtype.itemsize))
        depth = round_up(shape.depth, RUN) if shape.coding else shape.depth
        longest = STAGE_BYTES // bytes_per_depth
        if shape.coding and self.card.capability > HOPPER:
            longest = min(longest, 2 * RUN)  # or an RTX 50's compiler spills
        step = shape.least_step
        while 2 * step <= longest and depth % (2 * step) == 0:
            step *= 2
        return step

    def _product_sides(self, shape: ProductShape) -> tuple[int, int]:
        """The largest that still leave a program for each processor."""
        num_halves = 2 if shape.gated else 1
        rows = min(max(next_power_of_2(shape.rows), SMALLEST), 128 if self.has_tensor_cores else 64)
        if rows <= 2 * SMALLEST or not self.has_tensor_cores:
            weight_columns = 64
        elif shape.coding:  # a long trip's operands fill the registers, unless the card is an H100
            weight_columns = 128 if self.card.capability == HOPPER or shape.least_step == STEP else 64
        else:
            is_deep = shape.depth >= 2048  # else the outputs take much of the time, and the registers
            has_room = self.card.shared_bytes >= LARGE_SHARED_BYTES
            # An A100 has no registers left for the masks of a ragged edge.
            has_registers = self.card.capability >= HOPPER or num_halves * shape.width % 256 == 0
            weight_columns = 256 if is_deep and has_room and has_registers else 128

        columns = weight_columns // num_halves
        enough = BUSY_SHARE * self.card.num_processors
        while shape.num_experts * cdiv(shape.rows, rows) * cdiv(shape.width, columns) < enough:
            if rows > max(num_halves * columns, 2 * SMALLEST):
                rows //= 2
            elif columns > SMALLEST:
                columns //= 2
            else:
                break
        return rows, columns

    def planner(self, specs: list[AttentionSpec], max_rows: int) -> TaskPlanner:
        """All layers share a step's tasks, so a tile has as many rows as suit them all."""
        narrow_rows = min((max(self._least_queries(spec) // spec.group_size, 1) for spec in specs), default=1)
        wide_rows = min((max(self._most_queries(spec) // spec.group_size, 1) for spec in specs), default=1)
        return TaskPlanner(
            narrow_rows=narrow_rows,
            wide_rows=wide_rows,
            narrow_until=max_rows if self.is_safe or wide_rows == narrow_rows else SMALLEST,
            num_partials=0 if self.is_safe else NUM_PARTIALS,
            enough_tiles=cdiv(self.card.num_processors, min((spec.num_kv_heads for spec in specs), default=1)),
        )

    def attention(self, spec: AttentionSpec, rows: int, item_size: int) -> AttentionTile:
        """Its keys must not depend on its rows, because their number decides the order of sums."""
        channels = channels_of(spec)
        queries = max(self._least_queries(spec), next_power_of_2(rows * spec.group_size))
        budget = int(SHARED_SHARE * self.card.shared_bytes)
        bytes_per_key = 2 * channels * item_size  # with its value
        keys = 64 if self.has_tensor_cores else SMALLEST
        while keys > SMALLEST and self._most_queries(spec) * channels * item_size + 2 * keys * bytes_per_key > budget:
            keys //= 2
        # A block's number is loaded ahead of its keys, so it takes five stages to have two tiles of keys in flight.
        num_stages = 5 if self.card.capability >= AMPERE else 1
        num_warps = 8 if queries > 64 or queries * channels * item_size >= 16 << 10 else 4
        return AttentionTile(queries, keys, channels, num_stages, num_warps)

    def _least_queries(self, spec: AttentionSpec) -> int:
        return min(SMALLEST, self._most_queries(spec))

    def _most_queries(self, spec: AttentionSpec) -> int:
        """In a tile. Each has two rows of sums in registers: its split's, and those merged so far."""
        if not self.has_tensor_cores and channels_of(spec) > 256:
            return SMALLEST // 2  # or they would not fit in a T4's shared memory beside the keys
        if not self.has_tensor_cores:
            return 2 * SMALLEST if channels_of(spec) <= 64 else SMALLEST
        if channels_of(spec) > 128:
            return 2 * SMALLEST if channels_of(spec) == 256 else SMALLEST
        # An RTX 50's compiler spills with 16 queries of 128 channels for each warp. In a tile of 64, warps share them.
        return 64 if channels_of(spec) == 128 and self.card.capability > HOPPER else 128


def channels_of(spec: AttentionSpec) -> int:
    return max(SMALLEST, next_power_of_2(spec.head_size))
