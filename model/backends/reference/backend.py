"""A loop over a Program's ops."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import MAX_TOP_LOGPROBS, NO_STATE, Batch, Result
from ...options import BackendOptions
from ...program.int8 import rounded
from ...program.ops import (
    CLAMP_LIMIT,
    Attend,
    AttentionSpec,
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
from ..capacity import plan_capacity, wanted_context
from ..progress import with_progress
from ..resources import free_memory, has_gpu
from .functions import ACTIVATIONS, attention_weights, choose_experts, convolve, delta_rule, normalize, rotate
from .sampling import sample

BLOCK_SIZE = 16
OUTPUTS_AT_ONCE = 4096  # of a weight that is not kept: a large vocabulary's takes gigabytes in float32
Slots = tuple[np.ndarray, np.ndarray]  # blocks, and places within them


class ReferenceBackend:
    overlaps = False

    def __init__(
        self, program: Program, options: BackendOptions, device: torch.device | None = None, keep_weights: bool = True
    ) -> None:
        """Without `keep_weights`, each weight is read when it is used, and takes no memory in between."""
        self.program = program
        self.is_quantized = options.quantize == "int8"
        self.device = device or torch.device("cuda" if has_gpu() else "cpu")
        self.layout = layout = CacheLayout.of(program, wanted_context(program, options), BLOCK_SIZE, item_size=4)
        self.capacity = plan_capacity(
            program,
            replace(options, quantize="none"),  # it only rounds as int8 does, and keeps float32
            layout,
            item_size=4,
            max_rows=256,
            max_samples=128,
            free_bytes=free_memory(self.device, options) if keep_weights else sys.maxsize,
            cache_share=0.25,
        )
        self.weights: dict[Weight, Tensor] = {}
        if keep_weights:
            self.weights = {weight: self._weight(weight) for weight in with_progress(program.weights)}
        max_context = self.capacity.max_context
        self.rope_table = cache(lambda rope: rope.table(max_context))
        self.owners = program.assign_buffers()
        self.buffers: dict[Value, Tensor] = {}

        self.cache = Cache.allocate(layout, self.capacity, torch.float32, self._empty)
        # Each is [block, token, key or value, head, head_size].
        self.layers = [
            self.cache.layer(place).unflatten(1, (BLOCK_SIZE, 2, -1, spec.head_size))
            for place, spec in zip(layout.layers, program.cache_layers, strict=True)
        ]

    def _empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def launch(self, batch: Batch) -> Callable[[], Result]:
        self.cache.make_copies(batch)
        for out in self.forward(self.program.stage(batch.encodes), batch):
            output = out
        self.buffers.clear()
        if self.program.task != "generate":
            return lambda: Result.of_vectors(output.cpu().numpy())

        count = len(batch.sample_rows)
        result = Result(
            tokens=np.zeros(count, int),
            logprobs=np.zeros(count),
            top_tokens=np.zeros((count, MAX_TOP_LOGPROBS), int),
            top_logprobs=np.zeros((count, MAX_TOP_LOGPROBS)),
        )
        for index, row in enumerate(batch.sample_rows):
            history = self.cache.history[slots_of(batch, row, np.arange(batch.positions[row] + 1))]
            sample(output[index].cpu(), history.cpu().long(), batch, index, result)
        return lambda: result

    def forward(self, ops: list[Op], batch: Batch) -> Iterator[Tensor]:
        """Yield each op's output."""
        for op in ops:
            out = self._compute(op, batch)
            if addend := getattr(op, "addend", None):
                out = out + self.read(addend)
            self.write(op.out, out)
            yield out

    def read(self, value: Value) -> Tensor:
        return self.buffers[self.owners[value.whole]][:, value.start : value.start + value.width]

    def write(self, value: Value, rows: Tensor) -> None:
        self.buffers[self.owners[value]] = rows

    def _compute(self, op: Op, batch: Batch) -> Tensor:
        """All but the addend."""
        match op:
            case Embed():
                return self._embed(op, batch)
            case Elementwise():
                factor = self.read(op.factor) if op.factor else 1
                return ACTIVATIONS[op.activation](self.read(op.x)) * factor * op.scale
            case Linear():
                return self._linear(op)
            case Normalize():
                return normalize(self.read(op.x), op.norm)
            case Experts():
                return self._experts(op)
            case Store():
                return self._store(op, batch.of_samples() if op.out.selected else batch)
            case Attend():
                return self._attend(op, batch.of_samples() if op.out.selected else batch)
            case Convolve() | DeltaRule():
                return self._scan(op, batch)
            case Select():
                return self.read(op.x)[batch.sample_rows]
            case Pool():
                texts = self.read(op.x).split(np.diff(batch.sequence_starts).tolist())
                return torch.stack([rows.mean(0) if op.mean else rows[0] for rows in texts])

    def _weight(self, weight: Weight) -> Tensor:
        if self.weights:
            return self.weights[weight]
        return self._converted(weight.read())

    def _converted(self, rows: Tensor) -> Tensor:
        tensor = rows.to(self.device)
        return rounded(tensor) if self.is_quantized else tensor.float()

    def _embed(self, op: Embed, batch: Batch) -> Tensor:
        tokens = torch.tensor(batch.tokens, dtype=torch.int32, device=self.device)
        self.cache.history[slots_of(batch, slice(None), batch.positions)] = tokens
        if self.weights:
            x = self.weights[op.tokens][tokens]
        else:
            x = self._converted(op.tokens.outputs(batch.tokens.tolist()).read())
        return x if op.positions is None else x + op.positions[batch.positions].to(x)

    def _linear(self, op: Linear) -> Tensor:
        x = normalize(self.read(op.x), op.norm)
        if self.weights:
            y = F.linear(x, self.weights[op.weight])
        else:
            parts = op.weight.read().split(OUTPUTS_AT_ONCE)
            y = torch.cat([F.linear(x, self._converted(part)) for part in parts], dim=1)
        if op.bias is not None:
            y += op.bias.to(y)
        if op.gated:
            gate, up = y.chunk(2, dim=1)
            return ACTIVATIONS[op.activation](gate) * up * op.scale
        return ACTIVATIONS[op.activation](y) * op.scale

    def _experts(self, op: Experts) -> Tensor:
        x = self.read(op.x)
        shares, chosen = choose_experts(self.read(op.scores), op)
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            up_bias, down_bias = [each[expert].to(x) for each in op.biases] if op.biases else (None, None)
            gate, up = F.linear(x[rows], self._weight(op.ups[expert]), up_bias).chunk(2, dim=1)
            if op.clamps_up:
                up = 1 + up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
            y = F.linear(ACTIVATIONS[op.activation](gate) * up, self._weight(op.downs[expert]), down_bias)
            out[rows] += shares[rows, ranks, None] * y
        return out

    def _heads(self, value: Value, head_size: int) -> Tensor:
        """[row, head, head_size]"""
        return self.read(value).unflatten(1, (-1, head_size))

    def _rotated(self, value: Value, norm: Norm | None, spec: AttentionSpec, batch: Batch) -> Tensor:
        heads = normalize(self._heads(value, spec.head_size), norm)
        if not spec.rope:
            return heads
        return rotate(heads, spec.rope, self.rope_table(spec.rope)[batch.positions, None].to(heads))

    def _store(self, op: Store, batch: Batch) -> Tensor:
        spec = op.spec
        queries = self._rotated(op.queries, spec.query_norm, spec, batch)
        if spec.query_growth:
            queries = queries * spec.query_growth.factors(torch.from_numpy(batch.positions)).to(queries)[:, None, None]
        if op.keys and op.values:
            keys = self._rotated(op.keys, spec.key_norm, spec, batch)
            values = normalize(self._heads(op.values, spec.head_size), spec.value_norm)
            slots = slots_of(batch, slice(None), batch.positions, self.layout.layers[op.layer].slides)
            self.layers[op.layer][slots] = torch.stack([keys, values], dim=1)
        return queries.flatten(1)

    def _attend(self, op: Attend, batch: Batch) -> Tensor:
        out = torch.empty_like(self.read(op.queries))
        for sequence, (start, end) in enumerate(pairwise(batch.sequence_starts)):
            weights, values = self.attention(op, batch, sequence)
            out[start:end] = (weights @ values).transpose(0, 1).flatten(1)
        return out

    def _scan(self, op: Recurrent, batch: Batch) -> Tensor:
        assert batch.states
        slots = self.cache.states[:, self.layout.states[op]].unflatten(1, op.state_shape)
        operands = {name: self.read(value) for name, value in inputs(op).items()}
        out = torch.empty(len(batch.tokens), op.out.width, device=self.device)
        for (start, end), source in zip(pairwise(batch.sequence_starts), batch.states.sources, strict=True):
            state = slots[source] if batch.positions[start] else torch.zeros_like(slots[0])
            for row in range(start, end):
                own = {name: rows[row] for name, rows in operands.items()}
                if isinstance(op, Convolve):
                    out[row], state = convolve(op, state, **own)
                else:
                    out[row], state = delta_rule(op.spec, state, **own)
                if batch.states.targets[row] != NO_STATE:
                    slots[batch.states.targets[row]] = state
        return out

    def attention(self, op: Attend, batch: Batch, sequence: int) -> tuple[Tensor, Tensor]:
        """One sequence's weights, [head, row, key], and the values that they weigh, [head, key, head_size]."""
        start, end = batch.sequence_starts[sequence : sequence + 2]
        input_length = 0 if batch.input_lengths is None else batch.input_lengths[start]
        if op.over_input:
            key_positions = np.arange(input_length)
        else:
            window_start = batch.positions[start] + 1 - op.spec.window if op.spec.window else 0
            key_positions = np.arange(max(input_length, window_start), batch.positions[end - 1] + 1)
        stored = self.layers[op.layer][slots_of(batch, start, key_positions, self.layout.layers[op.layer].slides)]
        keys, values = stored.permute(1, 2, 0, 3).repeat_interleave(op.spec.group_size, dim=1)
        queries = self._heads(op.queries, op.spec.head_size)[start:end].transpose(0, 1)
        distances = torch.from_numpy(batch.positions[start:end, None] - key_positions).to(self.device)
        return attention_weights(queries, keys, distances, op.spec, is_causal=not op.over_input), values


def slots_of(batch: Batch, rows: int | slice, positions: np.ndarray, slides: bool = False) -> Slots:
    """Where the sequences of these rows keep these positions."""
    blocks = batch.tables(slides)[batch.table_starts[rows] + positions // BLOCK_SIZE]
    return blocks, positions % BLOCK_SIZE
