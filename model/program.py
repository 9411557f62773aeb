"""A model as a list of coarse ops. Architectures write one; back ends run it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import torch

from redpoll.model.checkpoint import Weight
from redpoll.model.errors import StartupError


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4

    @staticmethod
    def named(name: str) -> Activation:
        """The activation that a config.json calls `name`."""
        names = {"relu": 1, "silu": 2, "swish": 2, "gelu": 3, "gelu_new": 4, "gelu_fast": 4, "gelu_pytorch_tanh": 4}
        if name not in names:
            raise StartupError(f"the activation {name!r} is not supported")
        return Activation(names[name])


@dataclass(eq=False)
class Value:
    """A matrix with a row for each token of a step or, if `selected`, for each sampled token."""

    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Norm:
    """Layer norm if it has a shift, else RMS norm."""

    scale: torch.Tensor
    shift: torch.Tensor | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Embed:
    out: Value
    tokens: Weight
    positions: torch.Tensor | None  # small, and so always float32


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation(norm(x) @ weight + bias) + residual.

    If gated, the weight's first half goes through the activation and multiplies its second half.
    If `out` is selected and an input is not, only that input's sampled rows are read.
    """

    out: Value
    x: Value
    weight: Weight
    bias: torch.Tensor | None
    norm: Norm | None
    activation: Activation
    gated: bool
    residual: Value | None


@dataclass(frozen=True, eq=False)
class Store:
    """Split x into queries, keys and values; norm and rotate the first two; cache the last two."""

    out: Value  # the queries
    x: Value
    layer: int
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True, eq=False)
class Attend:
    """Each row's queries attend to the cached keys at its own position and the `window - 1` before it."""

    out: Value
    x: Value
    layer: int
    scale: float
    window: int


Op = Embed | Linear | Store | Attend


def inputs(op: Op) -> list[Value]:
    if isinstance(op, Embed):
        return []
    return [op.x, op.residual] if isinstance(op, Linear) and op.residual else [op.x]


@dataclass
class Program:
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    frequencies: torch.Tensor | None = None  # RoPE's angle per position, [head_size / 2]
    num_layers: int = 0
    ops: list[Op] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise StartupError(f"{self.num_heads} heads cannot share {self.num_kv_heads} key-value heads evenly")

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Value:
        return self._append(Embed(Value(tokens.depth), tokens, positions.read().float().clone() if positions else None))

    def linear(
        self,
        x: Value,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
        residual: Value | None = None,
    ) -> Value:
        out = Value(weight.width // 2 if gated else weight.width)
        return self._append(Linear(out, x, weight, bias, norm, activation, gated, residual))

    def attention(
        self,
        qkv: Value,
        scale: float,
        window: int | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Value:
        width, layer = self.num_heads * self.head_size, self.num_layers
        self.num_layers += 1
        queries = self._append(Store(Value(width), qkv, layer, query_norm, key_norm))
        return self._append(Attend(Value(width), queries, layer, scale, window or self.max_positions))

    def head(self, x: Value, weight: Weight, norm: Norm) -> None:
        """End with the logits. No row affects another after the last attention, so only sampled rows go on."""
        self.linear(x, weight, norm=norm)
        for op in reversed(self.ops):
            if isinstance(op, Attend):
                break
            op.out.selected = True

    def _append(self, op: Op) -> Value:
        self.ops.append(op)
        return op.out

    @property
    def logits(self) -> Value:
        return self.ops[-1].out

    @property
    def vocab_size(self) -> int:
        return self.logits.width

    @property
    def weights(self) -> list[Weight]:
        """Every matrix, a tied one only once."""
        products = [op.weight for op in self.ops if isinstance(op, Linear)]
        tables = [op.tokens for op in self.ops if isinstance(op, Embed)]
        return list(dict.fromkeys(products + tables))

    @property
    def is_bfloat16(self) -> bool:
        return all(weight.dtype == torch.bfloat16 for weight in self.weights)

    def rotations(self, num_positions: int) -> torch.Tensor | None:
        """RoPE's cosines, then sines: [position, head_size]."""
        if self.frequencies is None:
            return None
        angles = torch.arange(num_positions, dtype=torch.float32).outer(self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def assign_buffers(self) -> dict[Value, Value]:
        """Map each value to the first one that used its memory. An op's output never overlaps its inputs."""
        last_use = {value: op for op in self.ops for value in inputs(op)}
        owners: dict[Value, Value] = {}
        free: list[Value] = []
        for op in self.ops:
            fitting = [old for old in free if (old.width, old.selected) == (op.out.width, op.out.selected)]
            owners[op.out] = fitting[-1] if fitting else op.out
            free = [old for old in free if old is not owners[op.out]]
            free += [owners[value] for value in dict.fromkeys(inputs(op)) if last_use[value] is op]
        return owners
