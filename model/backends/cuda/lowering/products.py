"""The launches of Linear, Experts and Normalize."""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from ....program.ops import Activation, Experts, Linear, Norm, Normalize, Op, Select, Value, inputs
from ....program.weight import Weight
from ..kernels import experts, linear, norm
from ..launch import Launch
from ..memory import Memory, stride_of
from ..staging import SAMPLE, word_of, words_in
from ..tiles import ProductShape, Tiling
from .arguments import Arguments, matrices, matrix, norm_arguments, row_size

NORMED_AT_ONCE = 2048  # numbers, by one program, unless a row has more
MOST_REGISTERS = 255  # of a thread. Unless it is told that all may be used, ptxas spills to keep to a round number


class ProductLowering:
    def __init__(self, memory: Memory, tiling: Tiling) -> None:
        self.memory = memory
        self.tiling = tiling
        self.gathered = gathered_selections(memory.program.ops)

    def normalize(self, op: Normalize, num_rows: int) -> Launch:
        operand = self._operand(op.x, op.norm)
        return self._normalize(self.memory.rows_of(op.out), operand, op.addend, num_rows)

    def linear(self, op: Linear, num_rows: int) -> list[Launch]:
        memory = self.memory
        order = op.weight.input_order if memory.weights[op.weight].is_own_coding else None
        launches, operand = self._prepare(op.x, op.norm, num_rows, order)
        addend = op.addend and self.gathered.get(op.addend, op.addend)
        product = self._product(
            op.weight,
            memory.rows_of(op.out),
            op.activation,
            op.gated,
            num_rows=num_rows,
            **operand,
            **matrices(memory, addend=addend),
            addend_rows=memory.inputs["sample_rows"] if op.addend in self.gathered else None,
            bias=memory.on_card(op.bias),
            scale=op.scale,
        )
        return [*launches, product]

    def experts(self, op: Experts, num_rows: int) -> list[Launch]:
        memory = self.memory
        num_experts = len(op.ups)
        padded_experts = next_power_of_2(num_experts)
        max_rows = memory.capacity.max_rows
        max_picks = max_rows * op.top_k
        inner = memory.workspace("experts' inner rows", max_picks, stride_of(op.downs[0].depth), dtype=memory.dtype)
        outputs = memory.workspace("experts' outputs", max_picks, stride_of(op.x.width), dtype=torch.float32)
        shares = memory.workspace("shares", max_picks, dtype=torch.float32)
        counts = memory.workspace("counts", padded_experts, dtype=torch.int32)
        by_expert: Arguments = {
            "expert_picks": memory.workspace("picks", num_experts, max_rows, dtype=torch.int32),
            "expert_counts": counts,
            "PADDED_EXPERTS": padded_experts,
            "MAX_ROWS": max_rows,
        }

        route = Launch(
            experts.route,
            (num_rows,),
            **matrices(memory, scores=op.scores),
            choice_biases=memory.on_card(op.choice_biases),
            expert_scales=memory.on_card(op.expert_scales),
            shares=shares,
            **by_expert,
            live=memory.inputs["samples"][word_of(SAMPLE, "row") :] if op.out.selected else memory.inputs["positions"],
            LIVE_STRIDE=words_in(SAMPLE) if op.out.selected else 1,
            TOP_K=op.top_k,
            RENORMALIZED=op.renormalized,
            NUM_EXPERTS=num_experts,
        )
        num_picks = num_rows * op.top_k
        shared = by_expert | {"num_rows": num_picks, "num_experts": min(num_experts, num_picks)}
        launches, operand = self._prepare(op.x, None, num_rows)
        up_biases, down_biases = map(memory.on_card, op.biases or (None, None))
        for_up: Arguments = operand | {"bias": up_biases, "PICKS_PER_ROW": op.top_k, "CLAMPS_UP": op.clamps_up}
        for_down: Arguments = matrix("x", inner) | {"bias": down_biases}
        up = self._product(op.ups[0], inner, op.activation, gated=True, **for_up, **shared)
        down = self._product(op.downs[0], outputs, Activation.NONE, gated=False, **for_down, **shared)
        combine = Launch(
            experts.combine,
            (num_rows,),
            **matrices(memory, out=op.out, addend=op.addend),
            **matrix("x", outputs),
            shares=shares,
            expert_counts=counts,
            PADDED_EXPERTS=padded_experts,
            TOP_K=op.top_k,
            **row_size(op.out.width),
        )
        return [route, *launches, up, down, combine]

    def _operand(self, x: Value, x_norm: Norm | None) -> Arguments:
        return {
            **matrices(self.memory, x=self.gathered.get(x, x)),
            "x_rows": self.memory.inputs["sample_rows"] if x in self.gathered else None,
            **norm_arguments(self.memory, x_norm),
        }

    def _prepare(
        self, x: Value, x_norm: Norm | None, num_rows: int, order: torch.Tensor | None = None
    ) -> tuple[list[Launch], Arguments]:
        """A product's left operand, and the launch that first norms, converts or reorders it, if the product cannot."""
        memory = self.memory
        operand = self._operand(x, x_norm)
        is_ready = x_norm is None and operand["x"].dtype == memory.dtype
        may_fuse = num_rows <= linear.MOST_FUSED_ROWS.value and not self.tiling.is_safe
        if order is None and (is_ready or may_fuse):
            return [], operand
        prepared = memory.workspace("operand", memory.capacity.max_rows, stride_of(x.width), dtype=memory.dtype)
        return [self._normalize(prepared, operand, None, num_rows, order)], matrix("x", prepared)

    def _normalize(
        self,
        out: torch.Tensor,
        operand: Arguments,
        addend: Value | None,
        num_rows: int,
        order: torch.Tensor | None = None,
    ) -> Launch:
        width = operand["x"].shape[1]
        tile_rows = max(NORMED_AT_ONCE // next_power_of_2(width), 1)
        return Launch(
            norm.normalize,
            (cdiv(num_rows, tile_rows),),
            **matrix("out", out),
            **operand,
            x_columns=self.memory.on_card(order),
            **matrices(self.memory, addend=addend),
            num_rows=num_rows,
            **row_size(width),
            ROWS=tile_rows,
        )

    def _product(
        self,
        weight: Weight,
        out: torch.Tensor,
        activation: Activation,
        gated: bool,
        *,
        num_rows: int,
        num_experts: int = 1,
        **options: Any,
    ) -> Launch:
        """At most `num_experts` share the rows. `options` give x, and replace the kernel's plain arguments."""
        values, coding, _ = self.memory.weights[weight]
        shape = ProductShape(
            rows=cdiv(num_rows, num_experts),
            width=weight.width // 2 if gated else weight.width,
            depth=weight.depth,
            gated=gated,
            x_size=options["x"].itemsize,
            coding=coding,
            num_experts=num_experts,
        )
        tile = self.tiling.product(shape)
        most_row_tiles = (num_rows + num_experts * (tile.rows - 1)) // tile.rows  # each expert's last may have one row
        plain = {
            "x_rows": None,
            **matrix("addend", None),
            "addend_rows": None,
            **norm_arguments(self.memory, None),
            "bias": None,
            "scale": 1.0,
            "CLAMPS_UP": False,
            "expert_picks": None,
            "expert_counts": None,
            "PADDED_EXPERTS": 0,
            "MAX_ROWS": 0,
            "PICKS_PER_ROW": 1,
        }
        return Launch(
            linear.linear,
            (most_row_tiles, cdiv(shape.width, tile.columns)),
            **matrix("out", out),
            **matrix("weight", values),
            CODING=coding,
            num_rows=num_rows,
            WIDTH=shape.width,
            DEPTH=weight.depth,
            ACTIVATION=activation.value,
            GATED=gated,
            DTYPE=getattr(tl, str(self.memory.dtype).removeprefix("torch.")),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.step,
            num_stages=tile.num_stages,
            num_warps=tile.num_warps,
            maxnreg=MOST_REGISTERS,
            **plain | options,
        )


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
