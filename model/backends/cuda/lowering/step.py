"""The launches of a whole step, and of the ops that are neither products nor attention."""

import torch
from triton import cdiv, next_power_of_2

from ....program.ops import (
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Normalize,
    Op,
    Pool,
    Select,
    Store,
    Value,
)
from ..kernels import rows, sampling
from ..launch import Launch
from ..memory import Memory
from ..staging import RESULT, word_of
from ..tiles import Tiling
from . import recurrent
from .arguments import matrices, matrix, row_size, step_inputs
from .attention import AttentionLowering
from .products import ProductLowering

ROW_CHUNK = 1024  # columns for one program of a kernel that has no sums
EMBED_CHUNK = 2048


class Lowering:
    def __init__(self, memory: Memory, tiling: Tiling) -> None:
        self.memory = memory
        self.program = memory.program
        self.products = ProductLowering(memory, tiling)
        self.attention = AttentionLowering(memory, tiling)

    def launches(self, bucket: int, encodes: bool = False) -> list[Launch]:
        launches = [launch for op in self.program.stage(encodes) for launch in self.launches_of(op, bucket)]
        if not encodes:
            launches.append(self._sample(self._count_rows(self.program.output, bucket)))
        return launches

    def launches_of(self, op: Op, bucket: int) -> list[Launch]:
        num_rows = self._count_rows(op.out, bucket)
        match op:
            case Embed():
                return [self._embed(op, num_rows)]
            case Elementwise():
                return [self._elementwise(op, num_rows)]
            case Linear():
                return self.products.linear(op, num_rows)
            case Normalize():
                return [self.products.normalize(op, num_rows)]
            case Experts():
                return self.products.experts(op, num_rows)
            case Store():
                return [self.attention.store(op, num_rows)]
            case Attend():
                return self.attention.attend(op, num_rows)
            case Convolve():
                return [recurrent.convolve(self.memory, op, num_rows)]
            case DeltaRule():
                return [recurrent.delta_rule(self.memory, op, num_rows)]
            case Select():
                return [] if op.out in self.products.gathered else [self._select(op, num_rows)]
            case Pool():
                return [self._pool(op, num_rows)]

    def _count_rows(self, value: Value, bucket: int) -> int:
        return min(bucket, self.memory.capacity.max_samples) if value.selected else bucket

    def _embed(self, op: Embed, num_rows: int) -> Launch:
        memory = self.memory
        table = memory.weights[op.tokens]
        return Launch(
            rows.embed,
            (num_rows, cdiv(op.out.width, EMBED_CHUNK)),
            **matrices(memory, out=op.out),
            **matrix("token_table", table.values),
            CODING=table.coding,
            position_table=memory.on_card(op.positions),
            history=memory.cache.history,
            drawn_tokens=memory.results[:, word_of(RESULT, "token")],
            DRAWN_STRIDE=memory.results.stride(0),
            **step_inputs(memory, "tokens", "positions", "table_starts", "block_tables"),
            VOCAB=op.tokens.width,
            WIDTH=op.out.width,
            CHUNK=min(next_power_of_2(op.out.width), EMBED_CHUNK),
        )

    def _elementwise(self, op: Elementwise, num_rows: int) -> Launch:
        return Launch(
            rows.elementwise,
            (num_rows, cdiv(op.out.width, ROW_CHUNK)),
            **matrices(self.memory, out=op.out, x=op.x, factor=op.factor, addend=op.addend),
            scale=op.scale,
            ACTIVATION=op.activation.value,
            IS_ONE_FACTOR=op.factor is not None and op.factor.width == 1,
            WIDTH=op.out.width,
            CHUNK=ROW_CHUNK,
        )

    def _select(self, op: Select, num_rows: int) -> Launch:
        return Launch(
            rows.select,
            (num_rows, cdiv(op.out.width, ROW_CHUNK)),
            **matrices(self.memory, out=op.out, x=op.x),
            **step_inputs(self.memory, "sample_rows"),
            WIDTH=op.out.width,
            CHUNK=ROW_CHUNK,
        )

    def _pool(self, op: Pool, num_rows: int) -> Launch:
        return Launch(
            rows.pool,
            (num_rows,),
            **matrices(self.memory, out=op.out, x=op.x),
            **step_inputs(self.memory, "sample_rows", "positions"),
            MEAN=op.mean,
            **row_size(op.out.width),
        )

    def _sample(self, num_samples: int) -> Launch:
        memory = self.memory
        logits = self.program.output
        return Launch(
            sampling.sample,
            (num_samples,),
            results=memory.results,
            **matrices(memory, logits=logits),
            scratch=memory.workspace("sampler", *memory.buffers[logits].shape, dtype=torch.int32),
            history=memory.cache.history,
            **step_inputs(memory, "samples", "positions", "table_starts", "block_tables"),
            VOCAB=logits.width,
            CHUNK=min(4096, max(16, next_power_of_2(logits.width) // 4)),
            num_warps=16,
        )
