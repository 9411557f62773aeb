"""Turn a Program's ops into the kernel launches that run them for one bucket of rows."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from ...program.ops import (
    Activation,
    Attend,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Norm,
    Normalize,
    Op,
    Pool,
    Select,
    Store,
    Value,
    inputs,
)
from ...program.weight import Weight
from .kernels import attention, experts, linear, rows, sampling, store
from .launch import Card, Launch
from .memory import Memory, stride_of
from .staging import RESULT, SAMPLE, word_of, words_in
from .tiles import SMALLEST, attention_tile, product_tile

Arguments = dict[str, Any]
MOST_SPLIT_ROWS = 16  # more rows than this fill a card with one program for all of a tile's keys
ROW_CHUNK = 1024  # columns for one program of a kernel that has no sums
NO_WINDOW = 2**30


def matrix(name: str, tensor: torch.Tensor | None) -> Arguments:
    """Kernels take a matrix as `name` and NAME_STRIDE."""
    return {name: tensor, f"{name.upper()}_STRIDE": 0 if tensor is None else tensor.stride(0)}


class Lowering:
    def __init__(self, memory: Memory, card: Card) -> None:
        self.memory = memory
        self.card = card
        self.program = memory.program
        self.gathered = gathered_selections(self.program.ops)
        self.head_norm = cache(Norm.for_each_of)  # so that every bucket's launch has the same vectors

    def launches(self, bucket: int, one_tile: bool = False, encodes: bool = False) -> list[Launch]:
        """With `one_tile`, every bucket runs the very same compiled kernels."""
        launches = [launch for op in self.program.stage(encodes) for launch in self.launches_of(op, bucket, one_tile)]
        if not encodes:
            launches.append(self._sample(self._count_rows(self.program.output, bucket)))
        return launches

    def launches_of(self, op: Op, bucket: int, one_tile: bool = False) -> list[Launch]:
        num_rows = self._count_rows(op.out, bucket)
        match op:
            case Embed():
                return [self._embed(op, num_rows)]
            case Elementwise():
                return [self._elementwise(op, num_rows)]
            case Linear():
                return [self._linear(op, num_rows, one_tile)]
            case Normalize():
                values = self._values(out=op.out, x=op.x, addend=op.addend)
                return [Launch(rows.normalize, (num_rows,), **values, **self._norm("norm", op.norm), **row_size(op))]
            case Experts():
                return self._experts(op, num_rows, one_tile)
            case Store():
                return [self._store(op, num_rows)]
            case Attend():
                return [self._attend(op, num_rows, is_split=num_rows <= MOST_SPLIT_ROWS and not one_tile)]
            case Select():
                return [] if op.out in self.gathered else [self._select(op, num_rows)]
            case Pool():
                arguments = self._values(out=op.out, x=op.x) | self._inputs("sample_rows", "positions")
                return [Launch(rows.pool, (num_rows,), **arguments, MEAN=op.mean, **row_size(op))]

    def _count_rows(self, value: Value, bucket: int) -> int:
        return min(bucket, self.memory.capacity.max_samples) if value.selected else bucket

    def _embed(self, op: Embed, num_rows: int) -> Launch:
        memory = self.memory
        return Launch(
            rows.embed,
            (num_rows,),
            **self._values(out=op.out),
            token_table=memory.weights[op.tokens],
            token_scales=memory.weight_scales.get(op.tokens),
            position_table=memory.on_card(op.positions),
            history=memory.history,
            drawn_tokens=memory.results[:, word_of(RESULT, "token")],
            DRAWN_STRIDE=memory.results.stride(0),
            **self._inputs("tokens", "positions", "table_starts", "block_tables"),
            **row_size(op),
        )

    def _elementwise(self, op: Elementwise, num_rows: int) -> Launch:
        return Launch(
            rows.elementwise,
            (num_rows, cdiv(op.out.width, ROW_CHUNK)),
            **self._values(out=op.out, x=op.x, factor=op.factor, addend=op.addend),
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
            **self._values(out=op.out, x=op.x),
            **self._inputs("sample_rows"),
            WIDTH=op.out.width,
            CHUNK=ROW_CHUNK,
        )

    def _sample(self, num_samples: int) -> Launch:
        logits = self.program.output
        scratch_shape = self.memory.buffers[logits].shape
        return Launch(
            sampling.sample,
            (num_samples,),
            results=self.memory.results,
            **self._values(logits=logits),
            scratch=self.memory.workspace("sampler", *scratch_shape, dtype=torch.int32),
            history=self.memory.history,
            **self._inputs("samples", "positions", "table_starts", "block_tables"),
            VOCAB=logits.width,
            CHUNK=min(4096, max(16, next_power_of_2(logits.width) // 4)),
            num_warps=16,
        )

    # Products

    def _linear(self, op: Linear, num_rows: int, one_tile: bool) -> Launch:
        x = self.gathered.get(op.x, op.x)
        addend = op.addend and self.gathered.get(op.addend, op.addend)
        sample_rows = self.memory.inputs["sample_rows"]
        return self._product(
            op.weight,
            self.memory.rows_of(x),
            self.memory.rows_of(op.out),
            op.activation,
            op.gated,
            num_rows=num_rows,
            tiled_for=SMALLEST if one_tile else num_rows,
            x_rows=sample_rows if op.x in self.gathered else None,
            **self._values(addend=addend),
            addend_rows=sample_rows if op.addend in self.gathered else None,
            **self._norm("norm", op.norm),
            bias=self.memory.on_card(op.bias),
            scale=op.scale,
        )

    def _product(
        self,
        weight: Weight,
        x: torch.Tensor,
        out: torch.Tensor,
        activation: Activation,
        gated: bool,
        *,
        num_rows: int,
        tiled_for: int,
        num_experts: int = 1,
        **options: Any,
    ) -> Launch:
        """The tile is the one that suits `tiled_for` rows. `options` replace the kernel's plain arguments."""
        dtype = self.memory.dtype
        width = weight.width // 2 if gated else weight.width
        tile = product_tile(self.card, tiled_for, width, gated, x.itemsize, dtype.itemsize)
        plain = {
            "x_rows": None,
            **matrix("addend", None),
            "addend_rows": None,
            **self._norm("norm", None),
            "bias": None,
            "scale": 1.0,
            "expert_picks": None,
            "expert_counts": None,
            "MAX_ROWS": 0,
            "PICKS_PER_ROW": 1,
        }
        return Launch(
            linear.linear,
            (cdiv(num_rows, tile.rows), cdiv(width, tile.columns), num_experts),
            **matrix("out", out),
            **matrix("x", x),
            weight=self.memory.weights[weight],
            weight_scales=self.memory.weight_scales.get(weight),
            num_rows=num_rows,
            WIDTH=width,
            DEPTH=weight.depth,
            ACTIVATION=activation.value,
            GATED=gated,
            DTYPE=getattr(tl, str(dtype).removeprefix("torch.")),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.step,
            num_stages=tile.num_stages,
            num_warps=tile.num_warps,
            **plain | options,
        )

    def _experts(self, op: Experts, num_rows: int, one_tile: bool) -> list[Launch]:
        memory = self.memory
        num_experts = len(op.ups)
        padded_experts = next_power_of_2(num_experts)
        max_rows = memory.capacity.max_rows
        max_picks = max_rows * op.top_k
        inner = memory.workspace("experts' inner rows", max_picks, stride_of(op.downs[0].depth), dtype=memory.dtype)
        outputs = memory.workspace("experts' outputs", max_picks, stride_of(op.x.width), dtype=torch.float32)
        shares = memory.workspace("shares", max_picks, dtype=torch.float32)
        counts = memory.workspace("counts", padded_experts, dtype=torch.int32)
        picks = memory.workspace("picks", num_experts, max_rows, dtype=torch.int32)
        by_expert: Arguments = {"expert_picks": picks, "expert_counts": counts, "MAX_ROWS": max_rows}

        route = Launch(
            experts.route,
            (num_rows,),
            **self._values(scores=op.scores),
            shares=shares,
            **by_expert,
            live=memory.inputs["samples"][word_of(SAMPLE, "row") :] if op.out.selected else memory.inputs["positions"],
            LIVE_STRIDE=words_in(SAMPLE) if op.out.selected else 1,
            TOP_K=op.top_k,
            RENORMALIZED=op.renormalized,
            NUM_EXPERTS=num_experts,
            PADDED_EXPERTS=padded_experts,
        )
        mean_rows = num_rows * op.top_k // num_experts
        shared = by_expert | {
            "num_rows": num_rows,
            "tiled_for": SMALLEST if one_tile else mean_rows,
            "num_experts": num_experts,
        }
        x = memory.rows_of(op.x)
        up = self._product(op.ups[0], x, inner, op.activation, gated=True, PICKS_PER_ROW=op.top_k, **shared)
        down = self._product(op.downs[0], inner, outputs, Activation.NONE, gated=False, **shared)
        combine = Launch(
            experts.combine,
            (num_rows,),
            **self._values(out=op.out, addend=op.addend),
            **matrix("x", outputs),
            shares=shares,
            expert_counts=counts,
            PADDED_EXPERTS=padded_experts,
            TOP_K=op.top_k,
            **row_size(op),
        )
        return [route, up, down, combine]

    # Attention

    def _store(self, op: Store, num_rows: int) -> Launch:
        spec = op.spec
        return Launch(
            store.rotate_and_store,
            (num_rows, spec.num_kv_heads),
            **self._values(out=op.out, queries=op.queries, keys=op.keys, values=op.values),
            **self._cache_layer(op),
            **self._norm("query_norm", spec.query_norm and self.head_norm(spec.query_norm, spec.num_heads)),
            **self._norm("key_norm", spec.key_norm and self.head_norm(spec.key_norm, spec.num_kv_heads)),
            rotations=spec.rope and self.memory.rotations(spec.rope),
            ROPE_WIDTH=spec.rope.width if spec.rope else 0,
            INTERLEAVED=spec.rope is not None and spec.rope.interleaved,
            PADDED_GROUP=next_power_of_2(spec.group_size),
            PADDED=next_power_of_2(spec.head_size),
        )

    def _attend(self, op: Attend, num_rows: int, is_split: bool) -> Launch:
        memory = self.memory
        spec = op.spec
        tile = attention_tile(self.card, spec, memory.cache.itemsize)
        num_splits = attention.NUM_SPLITS.value
        num_tiles = MOST_SPLIT_ROWS * spec.num_kv_heads
        partial_size = tile.channels + attention.PARTIAL_TAIL.value
        partials = memory.workspace("partials", num_tiles, num_splits, tile.queries, partial_size, dtype=torch.float32)
        return Launch(
            attention.attend,
            (num_rows, spec.num_kv_heads, num_splits if is_split else 1),
            **self._values(out=op.out, queries=op.queries),
            **self._cache_layer(op),
            partials=partials if is_split else None,
            arrivals=memory.workspace("arrivals", num_tiles, dtype=torch.int32),
            position_bias=memory.on_card(spec.position_bias),
            BIAS_STRIDE=0 if spec.position_bias is None else spec.position_bias.shape[1],
            input_lengths=memory.inputs["input_lengths"] if self.program.encoder else None,
            num_rows=num_rows,
            window=min(spec.window or NO_WINDOW, NO_WINDOW),
            scale=float(spec.scale),
            SOFT_CAP=float(spec.soft_cap) if spec.soft_cap else None,
            OVER_INPUT=op.over_input,
            PADDED=tile.channels,
            TILE_QUERIES=tile.queries,
            TILE_KEYS=tile.keys,
            num_stages=tile.num_stages,
        )

    # Arguments that several kernels take

    def _values(self, **values: Value | None) -> Arguments:
        arguments: Arguments = {}
        for name, value in values.items():
            arguments |= matrix(name, self.memory.rows_of(value) if value else None)
        return arguments

    def _inputs(self, *names: str) -> Arguments:
        return {name: self.memory.inputs[name] for name in names}

    def _norm(self, name: str, norm: Norm | None) -> Arguments:
        return {
            f"{name}_scale": self.memory.on_card(norm and norm.scale),
            f"{name}_shift": self.memory.on_card(norm and norm.shift),
            f"{name}_epsilon": float(norm.epsilon) if norm else 0.0,
        }

    def _cache_layer(self, op: Store | Attend) -> Arguments:
        return self._inputs("positions", "table_starts", "block_tables") | {
            "cache": self.memory.cache_layers[op.layer][0],
            "BLOCK_STRIDE": self.memory.cache.stride(0),
            "KV_HEADS": op.spec.num_kv_heads,
            "GROUP_SIZE": op.spec.group_size,
            "HEAD_SIZE": op.spec.head_size,
        }


def row_size(op: Op) -> Arguments:
    return {"WIDTH": op.out.width, "PADDED": next_power_of_2(op.out.width)}


def gathered_selections(ops: list[Op]) -> dict[Value, Value]:
    """Map the output of each Select that needs no launch to its input: a product can gather the rows as it reads."""
    gathered = {}
    for index, select in enumerate(ops):
        if not isinstance(select, Select):
            continue
        later = ops[index + 1 :]
        reads = [(op, value) for op in later for value in inputs(op).values() if value.whole is select.out]
        is_read_by_products = bool(reads) and all(isinstance(op, Linear) and value is select.out for op, value in reads)
        keeps_its_input = all(op.out.selected for op in later)  # no selected value takes over a full one's buffer
        if is_read_by_products and keeps_its_input:
            gathered[select.out] = select.x
    return gathered
