"""A model as a list of coarse ops. Architectures write one; back ends run it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import torch

from ..batch import Task
from ..checkpoint.reader import Weight
from ..errors import StartupError


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4
    TANH = 5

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
    """Each row's queries attend to a range of the cached keys.

    Over the input, that is all of the encoder's input. Otherwise it is the row's own position and the
    `window - 1` before it, but none of an encoder's input.
    """

    out: Value
    x: Value
    layer: int
    scale: float
    window: int
    over_input: bool
    bias: torch.Tensor | None  # added to a score before the scale: [head, max_positions + key's position - row's]


@dataclass(frozen=True, eq=False)
class Normalize:
    """For a norm whose result is needed by more than the next product."""

    out: Value
    x: Value
    norm: Norm


@dataclass(frozen=True, eq=False)
class Pool:
    """For each input, the mean of its rows, or its first."""

    out: Value
    x: Value
    mean: bool


@dataclass(frozen=True, eq=False)
class Experts:
    """out = residual + the gated feed-forward layers that `scores` ranks highest, weighted by its softmax."""

    out: Value
    x: Value
    scores: Value
    ups: list[Weight]
    downs: list[Weight]
    top_k: int
    renormalized: bool  # the softmax is over the chosen experts alone
    activation: Activation
    residual: Value


Op = Embed | Linear | Store | Attend | Normalize | Pool | Experts


def inputs(op: Op) -> list[Value]:
    return [value for name, value in vars(op).items() if isinstance(value, Value) and name != "out"]


@dataclass
class Program:
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    frequencies: torch.Tensor | None = None  # RoPE's angle per position, [head_size / 2]
    overflows_float16: bool = False  # in its activations
    num_layers: int = 0  # of the cache
    task: Task = "generate"
    num_encoder_ops: int = 0  # a step runs either these first ops or the rest
    start_token: int | None = None  # follows an encoder's input, if a decoder does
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
        out = Value(weight.width // 2 if gated else weight.width, x.selected)
        return self._append(Linear(out, x, weight, bias, norm, activation, gated, residual))

    def attention(
        self,
        qkv: Value,
        scale: float,
        window: int | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Value:
        layer = self.num_layers
        return self.attend(self.store(qkv, layer, query_norm, key_norm), layer, scale, window)

    def store(self, qkv: Value, layer: int, query_norm: Norm | None = None, key_norm: Norm | None = None) -> Value:
        self.num_layers = max(self.num_layers, layer + 1)
        return self._append(Store(Value(self.num_heads * self.head_size), qkv, layer, query_norm, key_norm))

    def attend(
        self, queries: Value, layer: int, scale: float, window: int | None = None, bias: torch.Tensor | None = None
    ) -> Value:
        return self._append(
            Attend(Value(queries.width), queries, layer, scale, window or self.max_positions, False, bias)
        )

    def attend_to_input(self, queries: Value, layer: int, scale: float, bias: torch.Tensor | None = None) -> Value:
        """An encoder's input is computed whole in one step, so all its layers can use one layer of the cache."""
        return self._append(Attend(Value(queries.width), queries, layer, scale, self.max_positions, True, bias))

    def normalize(self, x: Value, norm: Norm) -> Value:
        return self._append(Normalize(Value(x.width), x, norm))

    def pool(self, x: Value, mean: bool) -> Value:
        return self._append(Pool(Value(x.width, selected=True), x, mean))

    def experts(
        self,
        x: Value,
        scores: Value,
        ups: list[Weight],
        downs: list[Weight],
        top_k: int,
        renormalized: bool,
        activation: Activation,
        residual: Value,
    ) -> Value:
        if not 0 < top_k <= len(ups):
            raise StartupError(f"{top_k} of {len(ups)} experts cannot be chosen")
        return self._append(Experts(Value(x.width), x, scores, ups, downs, top_k, renormalized, activation, residual))

    def end_encoder(self, task: Task, start_token: int | None = None) -> None:
        self.task, self.num_encoder_ops, self.start_token = task, len(self.ops), start_token

    def stage(self, encodes: bool) -> list[Op]:
        return self.ops[: self.num_encoder_ops] if encodes else self.ops[self.num_encoder_ops :]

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
        """Or, with no decoder, each input's vector."""
        return self.ops[-1].out

    @property
    def vocab_size(self) -> int:
        return next(op.tokens.width for op in self.ops if isinstance(op, Embed))

    @property
    def weights(self) -> list[Weight]:
        """Every matrix, a tied one only once."""
        products = [op.weight for op in self.ops if isinstance(op, Linear)]
        products += [weight for op in self.ops if isinstance(op, Experts) for weight in op.ups + op.downs]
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
