"""Turn a Program's ops into the table that the kernels walk, with buffers for their values."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...arithmetic import ceil_div, round_up
from ...batch import Capacity, Result
from ...program.int8 import GROUP
from ...program.ops import (
    Activation,
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Norm,
    Normalize,
    Op,
    Pool,
    Recurrent,
    Select,
    Store,
    Value,
    inputs,
)
from ...program.program import Program
from ...program.weight import Weight
from ..cache import Cache, CacheLayout
from .cache import page_layouts
from .kernels.attention import AttendOp, Tiling
from .kernels.codes import MOST_BLOCK_ROWS
from .kernels.convolution import ConvolveOp
from .kernels.delta_rule import DeltaRuleOp
from .kernels.experts import CombineOp, DispatchOp, Picks, RouteOp
from .kernels.integers import ACTIVATION_NORM, GROUP_FLOATS, QuantizeOp
from .kernels.linear import EmbedOp, LinearOp, PackedWeight
from .kernels.records import Matrix, NormVectors, States
from .kernels.rows import ElementwiseOp, NormalizeOp, PoolOp, SelectOp
from .kernels.sampling import SampleOp
from .kernels.store import RopeTable, StoreOp
from .kernels.tiles import STRIP
from .memory import allocate
from .outliers import attention_factors
from .packing import PackedWeights, in_panels
from .rotations import Rotations
from .simd.codes import SLICE, SLICE_FLOATS
from .simd.pointers import NULL, Pointer
from .simd.target import LANES, LINE, TILE_ROWS
from .table import Table

BLOCK_FLOATS = 96 * 1024  # a block of rows this large stays in the second-level cache beside a strip
NO_WINDOW = 2**31


class Operand(NamedTuple):
    """A product's input, in the form that its kernel takes."""

    x: Matrix
    tile_stride: int
    may_be_private: bool = False


def stride_of(width: int) -> int:
    """Whole strips, and one line more, so that a column's rows fall in different sets of the cache."""
    return round_up(width, STRIP) + LINE


def rows_per_block(weight: PackedWeight) -> int:
    if not weight.coded.starts:
        return max(BLOCK_FLOATS // weight.depth, 4 * TILE_ROWS)
    tile_floats = TILE_ROWS * ceil_div(weight.depth, SLICE) * SLICE_FLOATS
    return min(TILE_ROWS * max(ceil_div(BLOCK_FLOATS, tile_floats), 2), MOST_BLOCK_ROWS)


class Lowering:
    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        weights: PackedWeights,
        layout: CacheLayout,
        memory: Cache,
        result: Result,
    ) -> None:
        self.capacity = capacity
        self.weights = weights
        self.layouts = page_layouts(program, layout, memory, weights.in_integers)
        self.history = Pointer.to(memory.history)
        self.states: dict[Recurrent, States] = {
            op: States(Pointer.to(memory.states) + span.start, layout.state_stride)
            for op, span in layout.states.items()
        }
        self.attention_factors = attention_factors(program) if weights.in_integers else {}
        self.owners = program.assign_buffers()
        self.buffers: dict[object, torch.Tensor] = {}
        self.tilings: dict[tuple[int, bool], Tiling] = {}  # by the size of group, and whether it is for samples
        self.padded = cache(padded)  # so that the layers which share a tensor share its copy
        self.query_growth = cache(lambda growth: Pointer.to(growth.factors(torch.arange(capacity.max_context))))
        self.rotations = Rotations(capacity.max_context)

        self.table = Table()
        for op in program.encoder:
            self._lower(op)
        self.num_encoder_entries = len(self.table)
        for op in program.decoder:
            self._lower(op)
        if program.decoder:
            self._lower_sampler(program.output, result)
        self.table.pack()
        self.output = self._buffer(program.output)[:, : program.output.width]

    def _lower(self, op: Op) -> None:
        selected = op.out.selected
        y = self._matrix(op.out)
        width = op.out.width
        match op:
            case Embed():
                self.table.add(self._embed(op), selected)
            case Elementwise():
                self.table.add(self._elementwise(op), selected)
            case Linear():
                self._lower_linear(op)
            case Normalize():
                normalize = NormalizeOp(self._matrix(op.x), y, width, self._norm(op.norm), self._matrix(op.addend))
                self.table.add(normalize, selected)
            case Experts():
                self._lower_experts(op)
            case Store():
                self.table.add(self._store(op), selected)
            case Attend():
                self.table.add(self._attend(op), selected)
            case Convolve():
                self.table.add(self._convolve(op), selected)
            case DeltaRule():
                self.table.add(self._delta_rule(op), selected)
            case Select():
                self.table.add(SelectOp(self._matrix(op.x), y, width), selected)
            case Pool():
                self.table.add(PoolOp(self._matrix(op.x), y, width, op.mean), selected)

    def _embed(self, op: Embed) -> EmbedOp:
        return EmbedOp(
            table=self.weights.places[op.tokens],
            factors=self.padded(self.weights.factors.get(op.tokens)),
            positions=Matrix(self.padded(op.positions), stride=op.out.width),
            history=self.history,
            y=self._matrix(op.out),
            width=op.out.width,
        )

    def _elementwise(self, op: Elementwise) -> ElementwiseOp:
        return ElementwiseOp(
            x=self._matrix(op.x),
            y=self._matrix(op.out),
            width=op.out.width,
            activation=op.activation,
            factor=self._matrix(op.factor),
            is_one_factor=op.factor is not None and op.factor.width == 1,
            scale=op.scale,
            addend=self._matrix(op.addend),
        )

    def _lower_sampler(self, logits: Value, result: Result) -> None:
        sample = SampleOp(
            logits=self._matrix(logits),
            vocab_size=logits.width,
            history=self.history,
            tokens=Pointer.to(result.tokens),
            logprobs=Pointer.to(result.logprobs),
            top_tokens=Pointer.to(result.top_tokens),
            top_logprobs=Pointer.to(result.top_logprobs),
        )
        self.table.add(sample, selected=True)

    # Products

    def _lower_linear(self, op: Linear) -> None:
        selected = op.out.selected
        factors = self.weights.factors.get(op.weight)
        operand = self._lower_operand(self._matrix(op.x), op.weight, selected, op.norm, factors)
        product = self._product(op.weight, operand, self._matrix(op.out), op.activation, op.gated)
        product = replace(product, scale=op.scale, addend=self._matrix(op.addend))
        if op.bias is not None:
            product.bias = in_strips(op.bias, op.gated)
        self.table.add(product, selected, may_be_private=operand.may_be_private)

    def _product(self, weight: Weight, operand: Operand, y: Matrix, activation: Activation, gated: bool) -> LinearOp:
        place = self.weights.places[weight]
        return LinearOp(
            weight=place,
            plane_size=self.weights.planes.shape[1],
            rows_per_block=rows_per_block(place),
            x=operand.x,
            tile_stride=operand.tile_stride,
            y=y,
            bias=self._temporary("zeros", place.num_strips * STRIP, rows=1).start,
            activation=activation,
            gated=gated,
            scale=1.0,
            addend=Matrix(),
        )

    def _lower_operand(
        self,
        x: Matrix,
        weight: Weight,
        selected: bool,
        norm: Norm | None = None,
        factors: torch.Tensor | None = None,
        top_k: int | None = None,
    ) -> Operand:
        """Add the op that prepares x for a product with the weight or, given `top_k`, for all of a layer's experts."""
        width = weight.depth
        copies = top_k or 1
        rows = copies * self.capacity.max_rows
        if not self.weights.in_integers:
            if norm is None:
                return Operand(x, x.stride)
            normed = self._temporary("normed", width, rows)
            self.table.add(NormalizeOp(x, normed, width, self._norm(norm), addend=Matrix()), selected)
            return Operand(normed, normed.stride)

        has_low_bytes = len(self.weights.planes) == 2
        for_codes = weight in self.weights.coded
        group, group_floats = (SLICE, SLICE_FLOATS) if for_codes else (GROUP, GROUP_FLOATS)
        quantize = QuantizeOp(
            x=x,
            width=width,
            norm=self._norm(norm),
            factors=self.padded(factors),
            # A group of int8 weights may have twice the usual norm.
            target_norm=ACTIVATION_NORM if has_low_bytes else ACTIVATION_NORM // 2,
            for_codes=for_codes,
            order=Pointer.to(weight.input_order) if for_codes else NULL,
            y=self._temporary("quantized", ceil_div(width, group) * group_floats, rows).start,
            group_stride=rows * group_floats,
        )
        self.table.add(quantize, selected, copies=copies, may_be_private=top_k is None)
        return Operand(Matrix(quantize.y, stride=group_floats), quantize.group_stride, may_be_private=top_k is None)

    def _lower_experts(self, op: Experts) -> None:
        selected = op.out.selected
        width = op.x.width
        inner_width = op.downs[0].depth
        num_slots = op.top_k * self.capacity.max_rows
        slots = self._temporary("slots", num_slots, rows=1).start
        picks = Picks(op.top_k, slots, shares=self._temporary("shares", num_slots, rows=1).start)
        # A thread may lag by a layer, and must still find this layer's counts, so these are never shared.
        expert_starts = Pointer.to(np.zeros(len(op.ups) + 1, np.int32))
        dispatched = self._temporary("dispatched", width, num_slots)
        inner = self._temporary("experts' inner rows", inner_width, num_slots)
        outputs = self._temporary("experts' outputs", width, num_slots)

        route = RouteOp(
            scores=self._matrix(op.scores),
            num_experts=len(op.ups),
            renormalized=op.renormalized,
            choice_biases=padded(op.choice_biases),
            expert_scales=padded(op.expert_scales),
            picks=picks,
            expert_starts=expert_starts,
        )
        self.table.add(route, selected)
        self.table.add(DispatchOp(self._matrix(op.x), dispatched, width, picks), selected, copies=op.top_k)
        factors = self.weights.factors.get(op)
        operand = self._lower_operand(dispatched, op.ups[0], selected, factors=factors, top_k=op.top_k)
        for expert, up in enumerate(op.ups):
            product = self._product(up, operand, inner, op.activation, gated=True)
            product.clamps_up = op.clamps_up
            if op.biases:
                product.bias = in_strips(op.biases.ups[expert], gated=True)
            self.table.add(product, selected, expert_start=expert_starts + expert)
        operand = self._lower_operand(inner, op.downs[0], selected, top_k=op.top_k)
        for expert, down in enumerate(op.downs):
            product = self._product(down, operand, outputs, Activation.NONE, gated=False)
            if op.biases:
                product.bias = in_strips(op.biases.downs[expert], gated=False)
            self.table.add(product, selected, expert_start=expert_starts + expert)
        self.table.add(CombineOp(outputs, self._matrix(op.out), width, picks, self._matrix(op.addend)), selected)

    # Attention

    def _store(self, op: Store) -> StoreOp:
        spec = op.spec
        factors = self.attention_factors.get(op)
        rope = RopeTable(Matrix(), width=0, interleaved=False)
        if spec.rope and spec.rope.width:
            rotations = Matrix(self.rotations.table_of(spec.rope), spec.rope.width)
            rope = RopeTable(rotations, spec.rope.width, spec.rope.interleaved)
        return StoreOp(
            queries=self._matrix(op.queries),
            keys=self._matrix(op.keys),
            values=self._matrix(op.values),
            y=self._matrix(op.out),
            num_kv_heads=spec.num_kv_heads,
            group_size=spec.group_size,
            layout=self.layouts[op.layer],
            query_norm=self._norm(spec.query_norm and spec.query_norm.for_each_of(spec.num_heads)),
            key_norm=self._norm(spec.key_norm and spec.key_norm.for_each_of(spec.num_kv_heads)),
            value_norm=self._norm(spec.value_norm and spec.value_norm.for_each_of(spec.num_kv_heads)),
            rope=rope,
            query_growth=self.query_growth(spec.query_growth) if spec.query_growth else NULL,
            key_factors=padded(1 / factors.keys) if factors else NULL,
            value_factors=padded(1 / factors.values) if factors else NULL,
        )

    def _attend(self, op: Attend) -> AttendOp:
        spec = op.spec
        factors = self.attention_factors.get(op)
        position_bias = Matrix()
        if spec.position_bias is not None:
            num_columns = spec.position_bias.shape[1]
            position_bias = Matrix(self.padded(spec.position_bias) + num_columns // 2, stride=num_columns)
        return AttendOp(
            queries=self._matrix(op.queries),
            y=self._matrix(op.out),
            num_kv_heads=spec.num_kv_heads,
            tiling=self._tiling(spec.group_size, op.out.selected),
            layout=self.layouts[op.layer],
            over_input=op.over_input,
            window=spec.window or NO_WINDOW,
            scale=spec.scale,
            soft_cap=spec.soft_cap or 0.0,
            position_bias=position_bias,
            sinks=padded(spec.sinks),
            query_factors=padded(factors.keys) if factors else NULL,
            output_factors=padded(factors.values) if factors else NULL,
        )

    def _tiling(self, group_size: int, selected: bool) -> Tiling:
        if (group_size, selected) not in self.tilings:
            count = np.zeros(1, np.int32)
            starts = np.zeros(self.capacity.max_rows * group_size + 1, np.int32)
            self.tilings[group_size, selected] = Tiling(group_size, selected, Pointer.to(count), Pointer.to(starts))
        return self.tilings[group_size, selected]

    # Recurrent layers

    def _convolve(self, op: Convolve) -> ConvolveOp:
        return ConvolveOp(
            x=self._matrix(op.x),
            y=self._matrix(op.out),
            width=op.out.width,
            num_taps=len(op.taps),
            taps=Matrix(padded(op.taps), stride=op.out.width),
            bias=padded(op.bias),
            activation=op.activation,
            states=self.states[op],
        )

    def _delta_rule(self, op: DeltaRule) -> DeltaRuleOp:
        spec = op.spec
        return DeltaRuleOp(
            **{name: self._matrix(value) for name, value in inputs(op).items()},
            y=self._matrix(op.out),
            num_heads=spec.num_value_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            key_heads=Pointer.to(spec.key_heads()),
            decay_rates=padded(spec.decay_rates),
            interval_biases=padded(spec.interval_biases),
            norm=self._norm(spec.norm),
            states=self.states[op],
        )

    # Memory

    def _matrix(self, value: Value | None) -> Matrix:
        if value is None:
            return Matrix()
        buffer = self._buffer(value.whole)
        return Matrix(Pointer.to(buffer) + value.start, buffer.stride(0))

    def _buffer(self, value: Value) -> torch.Tensor:
        rows = self.capacity.max_samples if value.selected else self.capacity.max_rows
        return self._allocate_once(self.owners[value], value.width, rows)

    def _temporary(self, role: str, width: int, rows: int) -> Matrix:
        """Memory that is needed only within one of the Program's ops, and that all of them share."""
        buffer = self._allocate_once((role, width, rows), width, rows)
        return Matrix(Pointer.to(buffer), buffer.stride(0))

    def _allocate_once(self, key: object, width: int, rows: int) -> torch.Tensor:
        if key not in self.buffers:
            self.buffers[key] = allocate(rows * stride_of(width), torch.float32).view(rows, -1)
        return self.buffers[key]

    def _norm(self, norm: Norm | None) -> NormVectors:
        if norm is None:
            return NormVectors()
        return NormVectors(self.padded(norm.scale), self.padded(norm.shift), norm.epsilon)


def in_strips(bias: torch.Tensor, gated: bool) -> Pointer:
    return padded(in_panels(bias[:, None], gated))


def padded(values: torch.Tensor | None) -> Pointer:
    """A flat copy that can be read in whole vectors."""
    return NULL if values is None else Pointer.to(F.pad(values.flatten(), (0, LANES)))
