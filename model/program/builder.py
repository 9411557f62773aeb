"""Write a Program as if it were a forward pass. Each call records one plain op; optimize.py fuses them later."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch

from ..batch import Task
from ..errors import StartupError
from .ops import (
    Activation,
    Attend,
    AttentionSpec,
    Convolve,
    DeltaRule,
    DeltaSpec,
    Elementwise,
    Embed,
    ExpertBiases,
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
from .program import Program
from .weight import Weight


@dataclass(frozen=True, eq=False)
class Rows:
    """Stands for a matrix with a row for each token. It has no numbers: computing with it records ops."""

    builder: ProgramBuilder
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, other: Rows) -> Rows:
        check_width(other, self.width)
        return self.builder.record(Elementwise(self._output(), self.value, addend=other.value))

    def __mul__(self, other: Rows | float) -> Rows:
        """By a number, by as many columns, or by one column."""
        if not isinstance(other, Rows):
            return self.builder.record(Elementwise(self._output(), self.value, scale=float(other)))
        if self.width < other.width:
            return other * self
        check_width(other, self.width, 1)
        return self.builder.record(Elementwise(self._output(), self.value, factor=other.value))

    def __rmul__(self, number: float) -> Rows:
        return self * number

    def __truediv__(self, number: float) -> Rows:
        return self * (1 / number)

    def activate(self, activation: Activation) -> Rows:
        return self.builder.record(Elementwise(self._output(), self.value, activation))

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> Rows:
        check_width(self, weight.depth)
        return self.builder.record(Linear(self._output(weight.width), self.value, weight, bias))

    def normalize(self, norm: Norm) -> Rows:
        check_width(self, len(norm.scale))
        return self.builder.record(Normalize(self._output(), self.value, norm))

    def convolve(self, taps: torch.Tensor, bias: torch.Tensor | None, activation: Activation) -> Rows:
        """Along the sequence, each channel on its own. `taps` is [tap, channel], and its last is for the row itself."""
        check_width(self, taps.shape[1])
        bias = torch.zeros(self.width) if bias is None else bias
        return self.builder.record(Convolve(self._output(), self.value, taps.contiguous(), bias, activation))

    def split(self, *widths: int) -> list[Rows]:
        """Slices of the columns, side by side. Nothing is copied."""
        check_width(self, sum(widths))
        starts = accumulate(widths, initial=self.value.start)
        return [
            Rows(self.builder, Value(width, self.value.selected, slice_of=self.value.whole, start=start))
            for width, start in zip(widths, starts, strict=False)
        ]

    def select(self) -> Rows:
        """Only the rows whose next token is wanted."""
        return self.builder.record(Select(Value(self.width, selected=True), self.value))

    def pool(self, mean: bool) -> Rows:
        """One row for each of an encoder's inputs: the mean of its rows, or its first."""
        return self.builder.record(Pool(Value(self.width, selected=True), self.value, mean))

    def experts(
        self,
        scores: Rows,
        ups: list[Weight],
        downs: list[Weight],
        *,
        top_k: int,
        renormalized: bool,
        activation: Activation,
        clamps_up: bool = False,
        biases: ExpertBiases | None = None,
        choice_biases: torch.Tensor | None = None,
        expert_scales: torch.Tensor | None = None,
    ) -> Rows:
        if not 0 < top_k <= len(ups):
            raise StartupError(f"{top_k} of {len(ups)} experts cannot be chosen")
        check_width(scores, len(ups))
        ups = [weight.in_plain_order() for weight in ups]
        downs = [weight.in_plain_order() for weight in downs]
        op = Experts(
            out=self._output(),
            x=self.value,
            scores=scores.unsliced().value,
            ups=ups,
            downs=downs,
            top_k=top_k,
            renormalized=renormalized,
            activation=activation,
            clamps_up=clamps_up,
            biases=biases,
            choice_biases=choice_biases,
            expert_scales=expert_scales,
        )
        return self.builder.record(op)

    def unsliced(self) -> Rows:
        """In memory of its own, for a kernel that writes in the padding after a row."""
        return self * 1.0 if self.value.slice_of else self

    def _output(self, width: int | None = None) -> Value:
        return Value(width or self.width, self.value.selected)


class ProgramBuilder:
    def __init__(self) -> None:
        self.encoder: list[Op] = []
        self.ops: list[Op] = []
        self.layer_outputs: list[Value] = []
        self.num_cache_layers = 0

    def record(self, op: Op) -> Rows:
        if len({value.selected for value in inputs(op).values()}) > 1:
            raise ValueError("an op cannot read both selected rows and all rows")
        self.ops.append(op)
        return Rows(self, op.out)

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Rows:
        position_table = positions.read().to(torch.float32, copy=True) if positions else None
        return self.record(Embed(Value(tokens.depth), tokens.in_plain_order(), position_table))

    def attention(self, queries: Rows, keys: Rows, values: Rows, spec: AttentionSpec) -> Rows:
        """Causal self-attention, in a new layer of the cache."""
        layer = self.num_cache_layers
        rotated = self.store(queries, keys, values, spec, layer)
        return self.attend(rotated, spec, layer)

    def shared_attention(self, queries: Rows, spec: AttentionSpec, layer: int) -> Rows:
        """Causal self-attention to what an earlier layer of the same shape and window has cached."""
        check_width(queries, spec.query_width)
        stored = next(op.spec for op in self.ops if isinstance(op, Store) and op.layer == layer)
        if (stored.num_kv_heads, stored.head_size, stored.window) != (spec.num_kv_heads, spec.head_size, spec.window):
            raise StartupError("layers that share keys and values must have the same heads and window")
        rotated = self.record(Store(Value(spec.query_width), queries.value, None, None, layer, spec))
        return self.attend(rotated, spec, layer)

    def delta_rule(
        self, queries: Rows, keys: Rows, values: Rows, gates: Rows, strengths: Rows, intervals: Rows, spec: DeltaSpec
    ) -> Rows:
        operands = queries, keys, values, gates, strengths, intervals
        widths = 2 * [spec.key_width] + 2 * [spec.value_width] + 2 * [spec.num_value_heads]
        for rows, width in zip(operands, widths, strict=True):
            check_width(rows, width)
        op = DeltaRule(
            out=Value(spec.value_width),
            queries=queries.value,
            keys=keys.value,
            values=values.value,
            gates=gates.value,
            strengths=strengths.value,
            intervals=intervals.value,
            spec=spec,
        )
        return self.record(op)

    def encoder_attention(self, queries: Rows, keys: Rows, values: Rows, spec: AttentionSpec) -> Rows:
        """Each row sees the whole input. That is computed in one step, so all layers share one layer of the cache."""
        rotated = self.store(queries, keys, values, spec, layer=0)
        return self.attend(rotated, spec, layer=0, over_input=True)

    def store(self, queries: Rows, keys: Rows, values: Rows, spec: AttentionSpec, layer: int) -> Rows:
        """Cache the keys and values, and return the queries, normed and rotated."""
        check_width(queries, spec.query_width)
        check_width(keys, spec.kv_width)
        check_width(values, spec.kv_width)
        self.num_cache_layers = max(self.num_cache_layers, layer + 1)
        return self.record(Store(Value(spec.query_width), queries.value, keys.value, values.value, layer, spec))

    def attend(self, queries: Rows, spec: AttentionSpec, layer: int, over_input: bool = False) -> Rows:
        return self.record(Attend(Value(spec.query_width), queries.value, layer, spec, over_input))

    def end_layer(self, x: Rows) -> None:
        """Mark a decoder layer's output, which /v1/inspect shows."""
        self.layer_outputs.append(x.value)

    def end_encoder(self) -> None:
        """The ops so far are the encoder's. What follows, if anything, is the decoder."""
        self.encoder = self.ops
        self.ops = []

    def finish(
        self,
        output: Rows,
        max_positions: int,
        task: Task = "generate",
        start_token: int | None = None,
        overflows_float16: bool = False,
    ) -> Program:
        if not output.value.selected:
            raise ValueError("a Program's output must come from select() or pool()")
        if output.value is not self.ops[-1].out:
            self.record(Elementwise(Value(output.width, selected=True), output.value))
        if task != "generate":
            self.end_encoder()
        return Program(
            encoder=self.encoder,
            decoder=self.ops,
            max_positions=max_positions,
            task=task,
            start_token=start_token,
            overflows_float16=overflows_float16,
            layer_outputs=self.layer_outputs,
        )


def check_width(rows: Rows, *allowed: int) -> None:
    """Kernels check no bounds, so a wrong width must be caught here."""
    if rows.width not in allowed:
        raise ValueError(f"an op needs rows {allowed[0]} wide, but these are {rows.width} wide")
