"""A Program's memory on the card, and the kernel launches that run it for a bucket of rows."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ...batch import Capacity
from ...checkpoint.reader import Weight
from ...program.builder import (
    Activation,
    Attend,
    Embed,
    Experts,
    Linear,
    Norm,
    Normalize,
    Op,
    Pool,
    Program,
    Store,
    Value,
)
from ...program.int8 import GROUP, quantize
from ..progress import with_progress
from . import attention, linear, sampling
from . import rows as by_row
from .launch import Card, Launch
from .staging import RESULT, SAMPLE, Layout

BLOCK_SIZE, STRANDS = attention.BLOCK_SIZE.value, attention.STRANDS.value
MOST_SPLIT_ROWS = 16  # more rows than this fill a card without splitting their keys


def stride_of(value: Value) -> int:
    return -(-value.width // 16) * 16


def shape_of(value: Value) -> dict[str, int]:
    return {"WIDTH": value.width, "STRIDE": stride_of(value), "PADDED": triton.next_power_of_2(value.width)}


class Lowering:
    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        dtype: torch.dtype,
        quantized: bool,
        device: torch.device,
        card: Card,
    ) -> None:
        self.program, self.capacity, self.device, self.card = program, capacity, device, card
        self.dtype = dtype
        self.weights: dict[Weight, torch.Tensor] = {}
        self.steps: dict[Weight, torch.Tensor] = {}  # the scales of int8 weights
        # A layer's experts lie end to end, so that one kernel finds them all from the first.
        runs = [each for op in program.ops if isinstance(op, Experts) for each in (op.ups, op.downs)]
        stacked = {weight for run in runs for weight in run}
        for run in runs + [[weight] for weight in program.weights if weight not in stacked]:
            count, width, depth = len(run), run[0].width, run[0].depth
            self.weights |= zip(
                run, self._empty(count, width, depth, dtype=torch.int8 if quantized else dtype), strict=True
            )
            if quantized:
                groups = triton.cdiv(depth, GROUP)
                self.steps |= zip(run, self._empty(count, width, groups, dtype=torch.float16), strict=True)
        self.workspaces: dict[object, torch.Tensor] = {}
        self.vectors: dict[torch.Tensor, torch.Tensor] = {}
        self.rotations = self._vector(program.rotations(capacity.max_context))

        cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        shape = capacity.num_blocks, program.num_layers, 2, program.num_kv_heads, BLOCK_SIZE, program.head_size
        self.cache = self._empty(*shape, dtype=cache_dtype)
        self.history = self._empty(capacity.num_blocks, BLOCK_SIZE, dtype=torch.int32)
        self.layout = Layout(capacity, program.vocab_size)
        self.words = self._empty(self.layout.size, dtype=torch.int32).zero_()
        self.inputs = {name: self.words[part] for name, part in self.layout.parts.items()}
        self.results = self._empty(capacity.max_samples, RESULT.itemsize // 4, dtype=torch.int32).zero_()
        self.scratch = self._empty(capacity.max_samples, stride_of(program.logits), dtype=torch.int32)

        self.group = program.num_heads // program.num_kv_heads
        self.num_queries = max(16, triton.next_power_of_2(self.group))
        self.padded_head = max(16, triton.next_power_of_2(program.head_size))
        tiles = MOST_SPLIT_ROWS * program.num_kv_heads
        self.partials = self._empty(tiles, STRANDS, self.num_queries, self.padded_head + 16, dtype=torch.float32)
        self.arrivals = self._empty(tiles, dtype=torch.int32).zero_()

        # What goes straight into a product is kept in the product's type; sums and the residual stream stay float32.
        residuals = {op.residual for op in program.ops if isinstance(op, Linear | Experts)}
        dtypes = {op.x: dtype for op in program.ops if isinstance(op, Linear) and not op.norm}
        dtypes = {value: kind for value, kind in dtypes.items() if value not in residuals}
        dtypes |= {op.x: cache_dtype for op in program.ops if isinstance(op, Attend)}
        shared: dict[tuple[Value, torch.dtype], torch.Tensor] = {}
        self.buffers: dict[Value, torch.Tensor] = {}
        for value, owner in program.assign_buffers().items():
            if (key := (owner, dtypes.get(value, torch.float32))) not in shared:
                rows = capacity.max_samples if value.selected else capacity.max_rows
                shared[key] = self._empty(rows, stride_of(value), dtype=key[1]).zero_()
            self.buffers[value] = shared[key]
        if program.task != "generate":
            self.results = self.buffers[program.logits].view(torch.int32)

    def load_weights(self) -> None:
        for weight in with_progress(self.weights):
            tensor = self.weights[weight]
            if self.steps:
                values, steps = quantize(weight.read().to(self.device))
                tensor.copy_(values.flatten(1)[:, : weight.depth])
                self.steps[weight].copy_(steps)
            else:
                tensor.copy_(weight.read_as(tensor.dtype))

    def launches(self, rows: int, one_tile: bool = False, encodes: bool = False) -> list[Launch]:
        """With `one_tile`, every bucket runs the very same compiled kernels."""
        samples, ops = min(rows, self.capacity.max_samples), self.program.stage(encodes)
        launches = [each for op in ops for each in self._launches(op, samples if op.out.selected else rows, one_tile)]
        return launches if encodes else [*launches, self._sample(samples)]

    def _launches(self, op: Op, rows: int, one_tile: bool) -> list[Launch]:
        match op:
            case Embed():
                return [self._embed(op, rows)]
            case Linear():
                return [self._linear(op, rows, linear.SMALL_ROWS if one_tile else rows)]
            case Store():
                return [self._store(op, rows)]
            case Attend():
                return [self._attend(op, rows, split=rows <= MOST_SPLIT_ROWS and not one_tile)]
            case Normalize():
                norm = {"scale": self._vector(op.norm.scale), "shift": self._vector(op.norm.shift)}
                return [self._by_row(by_row.normalize, rows, op, epsilon=op.norm.epsilon, **norm)]
            case Pool():
                places = {name: self.inputs[name] for name in ("sample_rows", "positions")}
                return [self._by_row(by_row.pool, rows, op, MEAN=int(op.mean), **places)]
            case Experts():
                return self._experts(op, rows, linear.SMALL_ROWS if one_tile else rows * op.top_k // len(op.ups))

    def _by_row(self, kernel: Any, rows: int, op: Normalize | Pool | Experts, **arguments: Any) -> Launch:
        ends = {"out": self.buffers[op.out], "x": self.buffers[op.x]}
        return Launch(kernel, (rows,), **ends | shape_of(op.out) | arguments)

    def _experts(self, op: Experts, rows: int, tiled_for: int) -> list[Launch]:
        count, top_k, most = len(op.ups), op.top_k, self.capacity.max_rows
        inner, wide = Value(op.downs[0].depth), Value(op.x.width)
        for value, dtype in (inner, self.dtype), (wide, torch.float32):
            self.buffers[value] = self._workspace(value is inner, most * top_k, stride_of(value), dtype=dtype)
        shares = self._workspace("shares", most, top_k, dtype=torch.float32)
        counts = self._workspace("counts", triton.next_power_of_2(count), dtype=torch.int32)
        lists = {"members": self._workspace("members", count, most, dtype=torch.int32), "counts": counts}
        live, live_stride = ("samples", SAMPLE.itemsize // 4) if op.out.selected else ("positions", 1)
        route = Launch(
            by_row.route,
            (rows,),
            scores=self.buffers[op.scores],
            shares=shares,
            **lists,
            live=self.inputs[live],
            LIVE_STRIDE=live_stride,
            TOP_K=top_k,
            RENORMALIZED=op.renormalized,
            MOST_ROWS=most,
            **shape_of(op.scores),
        )
        up = self._linear(Linear(inner, op.x, op.ups[0], None, None, op.activation, True, None), rows, tiled_for)
        down = self._linear(Linear(wide, inner, op.downs[0], None, None, Activation.NONE, False, None), rows, tiled_for)
        for product, sharers in (up, top_k), (down, 1):
            product.grid += (count,)
            product.arguments |= lists | {"MOST_ROWS": most, "X_SHARERS": sharers}
        sources = {"x": self.buffers[wide], "residual": self.buffers[op.residual], "shares": shares, "counts": counts}
        return [route, up, down, self._by_row(by_row.combine, rows, op, **sources, EXPERTS=len(counts), TOP_K=top_k)]

    def _workspace(self, role: object, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        if (role, shape) not in self.workspaces:
            self.workspaces[role, shape] = self._empty(*shape, dtype=dtype).zero_()
        return self.workspaces[role, shape]

    def _embed(self, op: Embed, rows: int) -> Launch:
        return Launch(
            attention.embed,
            (rows,),
            out=self.buffers[op.out],
            token_table=self.weights[op.tokens],
            steps=self.steps.get(op.tokens),
            position_table=self._vector(op.positions),
            history=self.history,
            results=self.results,
            tokens=self.inputs["tokens"],
            **self._paging(),
            WIDTH=op.out.width,
            OUT_STRIDE=stride_of(op.out),
            RESULT_WORDS=self.results.shape[1],
            PADDED=triton.next_power_of_2(op.out.width),
        )

    def _linear(self, op: Linear, rows: int, tiled_for: int) -> Launch:
        def rows_of(value: Value | None) -> torch.Tensor | None:
            return self.inputs["sample_rows"] if value and op.out.selected and not value.selected else None

        x, weight = self.buffers[op.x], self.weights[op.weight]
        tile = linear.choose_tile(self.card, tiled_for, op.out.width, op.gated, x.itemsize, self.dtype.itemsize)
        return Launch(
            linear.linear,
            (triton.cdiv(rows, tile["ROWS"]), triton.cdiv(op.out.width, tile["COLUMNS"])),
            out=self.buffers[op.out],
            x=x,
            x_rows=rows_of(op.x),
            scale=self._vector(op.norm.scale if op.norm else None),
            shift=self._vector(op.norm.shift if op.norm else None),
            weight=weight,
            steps=self.steps.get(op.weight),
            bias=self._vector(op.bias),
            residual=op.residual and self.buffers[op.residual],
            residual_rows=rows_of(op.residual),
            members=None,
            counts=None,
            MOST_ROWS=0,
            X_SHARERS=1,
            num_rows=rows,
            epsilon=op.norm.epsilon if op.norm else 0.0,
            WIDTH=op.out.width,
            DEPTH=op.weight.depth,
            OUT_STRIDE=stride_of(op.out),
            X_STRIDE=stride_of(op.x),
            ACTIVATION=op.activation.value,
            GATED=op.gated,
            DTYPE=getattr(tl, str(self.dtype).removeprefix("torch.")),
            **tile,
        )

    def _store(self, op: Store, rows: int) -> Launch:
        return Launch(
            attention.rotate_and_store,
            (rows, self.program.num_kv_heads),
            **self._heads(op),
            rotations=self.rotations,
            **self._head_norm("query", op.query_norm),
            **self._head_norm("key", op.key_norm),
            OUT_STRIDE=stride_of(op.out),
            X_STRIDE=stride_of(op.x),
            MEMBERS=triton.next_power_of_2(self.group + 1),
        )

    def _head_norm(self, name: str, norm: Norm | None) -> dict[str, Any]:
        return {
            f"{name}_scale": self._vector(norm.scale if norm else None),
            f"{name}_shift": self._vector(norm.shift if norm else None),
            f"{name}_epsilon": norm.epsilon if norm else 0.0,
        }

    def _attend(self, op: Attend, rows: int, split: bool) -> Launch:
        stage_bytes = 2 * attention.KEYS.value * self.padded_head * self.cache.itemsize
        return Launch(
            attention.attend,
            (rows, self.program.num_kv_heads, STRANDS if split else 1),
            **self._heads(op),
            partials=self.partials if split else None,
            arrivals=self.arrivals,
            input_lengths=self.inputs["input_lengths"] if self.capacity.has_encoder else None,
            bias=self._vector(op.bias),
            OVER_INPUT=op.over_input,
            num_rows=rows,
            window=op.window,
            scale=op.scale * math.log2(math.e),
            STRIDE=stride_of(op.x),
            QUERIES=self.num_queries,
            num_stages=2 if 3 * stage_bytes < self.card.shared_bytes else 1,
        )

    def _sample(self, samples: int) -> Launch:
        logits = self.program.logits
        return Launch(
            sampling.sample,
            (samples,),
            results=self.results,
            logits=self.buffers[logits],
            scratch=self.scratch,
            history=self.history,
            samples=self.inputs["samples"],
            **self._paging(),
            VOCAB=logits.width,
            STRIDE=stride_of(logits),
            CHUNK=min(4096, max(16, triton.next_power_of_2(logits.width) // 4)),
            num_warps=16,
        )

    def _paging(self) -> dict[str, Any]:
        return {name: self.inputs[name] for name in ("positions", "tables", "blocks")}

    def _heads(self, op: Store | Attend) -> dict[str, Any]:
        return self._paging() | {
            "out": self.buffers[op.out],
            "x": self.buffers[op.x],
            "cache": self.cache[0, op.layer],
            "BLOCK_STRIDE": self.cache.stride(0),
            "KV_HEADS": self.program.num_kv_heads,
            "GROUP": self.group,
            "SIZE": self.program.head_size,
            "PADDED": self.padded_head,
        }

    def _empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _vector(self, values: torch.Tensor | None) -> torch.Tensor | None:
        if values is not None and values not in self.vectors:
            self.vectors[values] = values.to(self.device)
        return None if values is None else self.vectors[values]
