"""Turn a Program into packed weights, buffers and a table of ops."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F

from ...batch import Capacity
from ...checkpoint.reader import Weight
from ...program.builder import Attend, Embed, Experts, Linear, Norm, Normalize, Op, Pool, Program, Store, Value
from ..progress import with_progress
from .integers import GROUP, RECORD, stored_depth
from .linear import count_strips, in_strips, pack
from .memory import allocate
from .outliers import attention_factors, column_factors
from .simd import LANES
from .tables import OP, Kind
from .tiles import STRIP

SAMPLED_EXPERTS = 4  # a layer's experts share their input, and so its factors, which these few decide


def stride_of(value: Value) -> int:
    """Whole strips, and one line more, so that a column's rows fall in different sets of the cache."""
    return -(-value.width // STRIP) * STRIP + 16


class Lowering:
    def __init__(self, program: Program, capacity: Capacity, dtype: torch.dtype) -> None:
        self.capacity, self.is_quantized = capacity, dtype != torch.float32
        self.owners = program.assign_buffers()
        self.buffers: dict[object, torch.Tensor] = {}
        self.vectors: dict[torch.Tensor, torch.Tensor] = {}  # the table holds only addresses
        self.rows: list[dict[str, float]] = []
        self.factors: dict[Weight | Op, torch.Tensor | None] = {}
        self._pack_weights(program, dtype)
        if self.is_quantized:
            self.factors.update(attention_factors(program).items())
        for op in program.stage(encodes=True):
            self._lower(op)
        self.num_encoder_ops = len(self.rows)
        for op in program.stage(encodes=False):
            self._lower(op)
        self._emit(Kind.SAMPLE, program.logits, self._buffer(program.logits), program.logits)
        self.logits = self.buffers[self.owners[program.logits]].view(capacity.max_samples, -1)

        self.table = np.array([tuple(row.get(name, 0) for name in OP.names or ()) for row in self.rows], OP)
        linears = np.flatnonzero(self.table["kind"] == Kind.LINEAR)
        self.table["next_linear"][linears] = np.roll(linears, -1)

    def _pack_weights(self, program: Program, dtype: torch.dtype) -> None:
        gated = {op.weight for op in program.ops if isinstance(op, Linear) and op.gated}
        gated |= {weight for op in program.ops if isinstance(op, Experts) for weight in op.ups}
        sizes = {
            weight: count_strips.py_func(weight.width >> (weight in gated), weight in gated)
            * STRIP
            * self._depth(weight)
            for weight in program.weights
        }
        self.offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        planes, element = (dtype.itemsize, torch.int8) if self.is_quantized else (1, dtype)
        self.weights = allocate(planes * sum(sizes.values()), element).view(planes, -1)
        experts = [op for op in program.ops if isinstance(op, Experts)]
        layer_of = {up: op for op in experts for up in op.ups}
        down_of = {up: down for op in experts for up, down in zip(op.ups, op.downs, strict=True)}
        downs = set(down_of.values())
        # Each expert's down comes before its up, which takes over its factors.
        for weight in with_progress(sorted(sizes, key=lambda weight: weight not in downs)):
            tensor = weight.read()
            if self.is_quantized:
                tensor = self._evened(weight, tensor, layer_of.get(weight), down_of.get(weight))
            pack(tensor, weight in gated, self.weights[:, self.offsets[weight] :][:, : sizes[weight]])

    def _evened(self, weight: Weight, tensor: torch.Tensor, layer: Experts | None, down: Weight | None) -> torch.Tensor:
        """Find a weight's factors, and divide by them. `layer` and `down` are given for an expert's up."""
        owner = layer or weight
        if owner not in self.factors:
            sample = [up.read() for up in layer.ups[:SAMPLED_EXPERTS]] if layer else [tensor]
            self.factors[owner] = column_factors(*sample)
        if (factors := self.factors[owner]) is not None:
            # bfloat16 has the range for it, and so needs no wider copy.
            tensor = tensor / factors.to(torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32)
        if down and (later := self.factors[down]) is not None:  # all experts' rows are quantized by one op
            tensor = tensor * torch.cat([torch.ones_like(later), later])[:, None]
        return tensor

    def _depth(self, weight: Weight) -> int:
        return stored_depth(weight.depth) if self.is_quantized else weight.depth

    def _lower(self, op: Op) -> None:
        match op:
            case Embed():
                table = {"weight": self.offsets[op.tokens], "depth": self._depth(op.tokens)} | self._factors(op.tokens)
                self._emit(Kind.EMBED, op.out, 0, op.out, positions=self._vector(op.positions), **table)
            case Linear():
                self._lower_linear(op)
            case Store():
                key_norm = {f"key_{name}": value for name, value in self._norm(op.key_norm).items()}
                norms = self._norm(op.query_norm) | key_norm
                self._emit(Kind.STORE, op.out, self._buffer(op.x), op.x, layer=op.layer, **norms, **self._factors(op))
            case Attend():
                fields = {"layer": op.layer, "window": op.window, "score_scale": op.scale}
                fields |= {"over_input": op.over_input, "bias": self._vector(op.bias)}
                fields["depth"] = 0 if op.bias is None else op.bias.shape[1] // 2
                self._emit(Kind.ATTEND, op.out, self._buffer(op.x), op.x, **fields, **self._factors(op))
            case Normalize():
                self._emit(Kind.NORM, op.out, self._buffer(op.x), op.x, **self._norm(op.norm))
            case Pool():
                self._emit(Kind.POOL, op.out, self._buffer(op.x), op.x, mean=op.mean)
            case Experts():
                self._lower_experts(op)

    def _lower_experts(self, op: Experts) -> None:
        top_k, wide, inner = op.top_k, Value(op.x.width, op.out.selected), Value(op.downs[0].depth, op.out.selected)
        # A thread may lag by a layer, and must still find this layer's counts, so `routes` is never shared.
        routes = self._vector(torch.zeros(len(op.ups) + 1))
        picks = {"picks": self._buffer(Value(2 * top_k), "picks"), "top_k": top_k}
        scores = self._buffer(op.scores)
        self._emit(Kind.ROUTE, op.scores, scores, op.scores, routes=routes, renormalized=op.renormalized, **picks)
        x = self._emit_into("dispatched", Kind.DISPATCH, wide, self._buffer(op.x), top_k, **picks)
        for weights, source, out, gated in [(op.ups, wide, inner, True), (op.downs, inner, wide, False)]:
            x, strides = self._operand("expert input", source, x, self._factors(op) if gated else {}, top_k)
            y, bias = self._buffer(out, f"expert output {gated}", top_k), self._vector(torch.zeros(2 * stride_of(out)))
            shared = {"y": y, "bias": bias, "gated": gated, "activation": op.activation if gated else 0}
            for expert, weight in enumerate(weights):
                place = {"weight": self.offsets[weight], "depth": self._depth(weight), "routes": routes + 4 * expert}
                self._emit(Kind.LINEAR, out, x, source, **shared, **place, **strides)
            x = y
        self._emit(Kind.COMBINE, op.out, x, wide, residual=self._buffer(op.residual), **picks)

    def _lower_linear(self, op: Linear) -> None:
        x, residual = self._input(op.x, op.out, "x"), self._input(op.residual, op.out, "residual") if op.residual else 0
        scaling = self._norm(op.norm) | self._factors(op.weight)
        x, strides = self._operand("operand", Value(op.x.width, op.out.selected), x, scaling)
        bias = torch.zeros(op.weight.width) if op.bias is None else op.bias
        self._emit(
            Kind.LINEAR,
            op.out,
            x,
            op.x,
            depth=self._depth(op.weight),
            weight=self.offsets[op.weight],
            bias=self._vector(in_strips(bias[:, None], op.gated).flatten()),
            activation=op.activation,
            gated=op.gated,
            residual=residual,
            **strides,
        )

    def _operand(
        self, role: str, value: Value, x: int, scaling: Mapping[str, float], copies: int = 0
    ) -> tuple[int, dict[str, int]]:
        """Prepare the input of the product that is emitted next, or of several experts' if there are `copies`."""
        if not self.is_quantized:
            y = self._emit_into(role, Kind.NORM, value, x, 1, **scaling) if scaling else x
            return y, {"input_stride": stride_of(value)}
        shared, copies = {"may_be_private": not copies}, copies or 1
        y = self._buffer(Value(-(-value.width // GROUP) * RECORD), role, copies)
        stride = copies * self.capacity.max_rows * RECORD
        self._emit(Kind.QUANTIZE, value, x, value, y=y, y_stride=stride, copies=copies, **shared, **scaling)
        return y, {"x_stride": RECORD, "input_stride": stride, **shared}

    def _input(self, value: Value, out: Value, role: str) -> int:
        """The address of an input with the same rows as `out`."""
        if out.selected and not value.selected:
            return self._emit_into(role, Kind.SELECT, Value(value.width, selected=True), self._buffer(value))
        return self._buffer(value)

    def _emit_into(self, role: str, kind: Kind, out: Value, x: int, copies: int = 1, **fields: float) -> int:
        """Add an op that the Program leaves implicit, writing to a buffer kept for `role`."""
        y = self._buffer(out, role, copies)
        self._emit(kind, out, x, out, y=y, copies=copies, **fields)
        return y

    def _emit(self, kind: Kind, out: Value, x: int, x_like: Value, **fields: float) -> None:
        y = fields.pop("y", 0) or self._buffer(out)
        shape = {
            "selected": out.selected,
            "width": out.width,
            "x_stride": stride_of(x_like),
            "y_stride": stride_of(out),
        }
        self.rows.append({"kind": kind, "x": x, "y": y, "copies": 1, **shape, **fields})

    def _buffer(self, value: Value, role: str = "", copies: int = 1) -> int:
        key = (role, value.width) if role else self.owners[value]
        if key not in self.buffers:
            rows = self.capacity.max_samples if value.selected and not role else self.capacity.max_rows
            self.buffers[key] = allocate(copies * rows * stride_of(value), torch.float32)
        return self.buffers[key].data_ptr()

    def _norm(self, norm: Norm | None) -> dict[str, float]:
        if norm is None:
            return {}
        return {"scale": self._vector(norm.scale), "shift": self._vector(norm.shift), "epsilon": norm.epsilon}

    def _factors(self, owner: Weight | Op) -> dict[str, int]:
        factors = self.factors.get(owner)
        return {} if factors is None else {"factors": self._vector(factors)}

    def _vector(self, values: torch.Tensor | None) -> int:
        if values is None:
            return 0
        if values not in self.vectors:
            self.vectors[values] = F.pad(values.flatten(), (0, LANES))
        return self.vectors[values].data_ptr()
