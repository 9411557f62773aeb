"""The ops of a Program, and the values that flow between them. Every back end implements each of these."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from ..errors import StartupError
from .rope import Rope
from .weight import Weight


@dataclass(frozen=True, eq=False)
class Value:
    """A matrix with a row for each token of a step or, if `selected`, for each token that is sampled."""

    width: int
    selected: bool = False
    # A slice has no op or memory of its own. It is the columns of another value, from `start` on.
    slice_of: Value | None = None
    start: int = 0

    @property
    def whole(self) -> Value:
        """The op's output that holds this value."""
        return self.slice_of or self


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4
    TANH = 5
    SIGMOID = 6
    CLAMPED_SILU = 7  # gpt-oss's: x * sigmoid(CLAMPED_SLOPE * x), of an x that is at most CLAMP_LIMIT


CLAMPED_SLOPE = 1.702
CLAMP_LIMIT = 7.0
UNIT_EPSILON = 1e-6  # in the squared length by which the delta rule divides a query or a key
SIGMOID_EPSILON = 1e-6  # in the sum by which the chosen experts' sigmoids are divided


@dataclass(frozen=True, eq=False)
class Norm:
    """Layer norm if it has a shift, else RMS norm."""

    scale: torch.Tensor
    shift: torch.Tensor | None
    epsilon: float

    def for_each_of(self, num_heads: int) -> Norm:
        """A norm of heads, with its vectors as [head, head_size] even if all heads share them."""
        scale = self.scale.expand(num_heads, -1).contiguous()
        shift = None if self.shift is None else self.shift.expand(num_heads, -1).contiguous()
        return Norm(scale, shift, self.epsilon)


@dataclass(frozen=True)
class QueryGrowth:
    """Queries grow with the logarithm of their position, so that attention stays sharp among many keys."""

    rate: float
    period: int  # positions, between two steps of it

    def factors(self, positions: torch.Tensor) -> torch.Tensor:
        return 1 + self.rate * torch.log1p(positions // self.period)


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """All that one layer's attention needs to know. No two layers need agree on any of it."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # multiplies each score
    window: int | None = None  # how many positions a row sees, its own included
    rope: Rope | None = None
    query_growth: QueryGrowth | None = None
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    # These norm each head on its own, before RoPE. Their vectors are [head_size] or [head, head_size].
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    # [head, 2 * n], added to a score before the scale. A key's column is n + its position - the query's.
    position_bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # [head]: a further score in each softmax, for a key whose value is zero

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise StartupError(f"{self.num_heads} heads cannot share {self.num_kv_heads} key-value heads evenly")
        if self.rope and self.rope.width > self.head_size:
            raise StartupError(f"RoPE cannot rotate {self.rope.width} channels of a head that has {self.head_size}")
        if self.window is not None and self.window < 1:
            raise StartupError(f"a sliding_window of {self.window} is not supported")

    @property
    def group_size(self) -> int:
        """How many query heads share a key-value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size


@dataclass(frozen=True, eq=False)
class DeltaSpec:
    """One layer's gated delta rule (Yang et al., 2024). Several value heads may share a head of queries and keys."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    decay_rates: torch.Tensor  # [value head]
    interval_biases: torch.Tensor  # [value head]
    norm: Norm  # RMS, of each head's output: [value_size]
    is_tiled: bool = False  # whether value heads take the key heads by turns, and not in runs

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise StartupError(f"{self.num_value_heads} value heads cannot share {self.num_key_heads} key heads evenly")

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_size

    def key_heads(self) -> torch.Tensor:
        """int32: each value head's."""
        heads = torch.arange(self.num_value_heads, dtype=torch.int32)
        return heads % self.num_key_heads if self.is_tiled else heads // (self.num_value_heads // self.num_key_heads)


@dataclass(frozen=True, eq=False)
class Embed:
    """Look up each row's token, and its position if there is a table for that. It notes the token in the cache."""

    out: Value
    tokens: Weight
    positions: torch.Tensor | None = None  # small, and so always float32


@dataclass(frozen=True, eq=False)
class Elementwise:
    """out = activation(x) * factor * scale + addend. A factor that is one column wide multiplies every column."""

    out: Value
    x: Value
    activation: Activation = Activation.NONE
    factor: Value | None = None
    scale: float = 1.0
    addend: Value | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation(norm(x) @ weight + bias) * scale + addend.

    If `gated`, only the first half of the product goes through the activation, and the second half multiplies it.
    """

    out: Value
    x: Value
    weight: Weight
    bias: torch.Tensor | None = None
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    gated: bool = False
    scale: float = 1.0
    addend: Value | None = None


@dataclass(frozen=True, eq=False)
class Normalize:
    """out = norm(x) + addend."""

    out: Value
    x: Value
    norm: Norm
    addend: Value | None = None


class ExpertBiases(NamedTuple):
    """[expert, output]"""

    ups: torch.Tensor
    downs: torch.Tensor


@dataclass(frozen=True, eq=False)
class Experts:
    """out = addend + the `top_k` gated feed-forward layers that `scores` ranks highest, weighted by its softmax.

    With `choice_biases`, the weights are the scores' sigmoids. Experts are then ranked by those plus the biases.
    """

    out: Value
    x: Value
    scores: Value
    ups: list[Weight]  # each is an expert's gate, stacked on its up
    downs: list[Weight]
    top_k: int
    renormalized: bool  # whether the softmax is over the chosen experts alone
    activation: Activation
    clamps_up: bool = False  # whether a gate multiplies 1 + its up, which is first kept within CLAMP_LIMIT of 0
    biases: ExpertBiases | None = None
    choice_biases: torch.Tensor | None = None  # [expert]
    expert_scales: torch.Tensor | None = None  # [expert]: multiplies its weight
    addend: Value | None = None


@dataclass(frozen=True, eq=False)
class Store:
    """Norm and rotate the queries and keys. The keys and values go into the cache, and the queries come out.

    A layer that reads an earlier one's cache has only queries.
    """

    out: Value
    queries: Value
    keys: Value | None
    values: Value | None
    layer: int  # of the cache
    spec: AttentionSpec


@dataclass(frozen=True, eq=False)
class Attend:
    """Each row's queries attend to a range of the cached keys.

    If `over_input`, that is all of the encoder's input. Otherwise it is the row's own position and those before it,
    as far as the window reaches, but none of an encoder's input.
    """

    out: Value
    queries: Value
    layer: int
    spec: AttentionSpec
    over_input: bool = False


@dataclass(frozen=True, eq=False)
class Convolve:
    """out = activation(bias + the row and the few before it, with weights for each channel). Those are its state."""

    out: Value
    x: Value
    taps: torch.Tensor  # [tap, channel]; the last is for the row itself
    bias: torch.Tensor
    activation: Activation

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.taps) - 1, self.x.width


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Each value head's state S is a matrix from keys to values. With queries and keys of unit length, a row does:

        S *= exp(-decay_rate * softplus(interval + interval_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        out = norm(query @ S / sqrt(key_size)) * silu(gate)

    Back ends take the rows one by one, so no bit depends on where a step ends.
    """

    out: Value
    queries: Value
    keys: Value
    values: Value
    gates: Value
    strengths: Value  # [row, value head]
    intervals: Value  # [row, value head]
    spec: DeltaSpec

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.spec.num_value_heads, self.spec.key_size, self.spec.value_size


@dataclass(frozen=True, eq=False)
class Select:
    """Keep only the rows that are sampled."""

    out: Value
    x: Value


@dataclass(frozen=True, eq=False)
class Pool:
    """For each of an encoder's inputs, the mean of its rows, or its first."""

    out: Value
    x: Value
    mean: bool


# Each row of these ops' output depends on the same row of their inputs, and on nothing else.
RowWise = Elementwise | Linear | Normalize | Experts
# These carry a state from each row of a sequence to the next. It starts as zeros.
Recurrent = Convolve | DeltaRule
Op = RowWise | Recurrent | Embed | Store | Attend | Select | Pool


def inputs(op: Op) -> dict[str, Value]:
    """The values that an op reads, by the name of their field."""
    return {name: value for name, value in vars(op).items() if isinstance(value, Value) and name != "out"}
