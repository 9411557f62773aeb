"""The arithmetic of the ops, on tensors."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...program.ops import (
    CLAMP_LIMIT,
    CLAMPED_SLOPE,
    SIGMOID_EPSILON,
    UNIT_EPSILON,
    Activation,
    AttentionSpec,
    Convolve,
    DeltaSpec,
    Experts,
    Norm,
)
from ...program.rope import Rope


def clamped_silu(x: Tensor) -> Tensor:
    x = x.clamp(max=CLAMP_LIMIT)
    return x * torch.sigmoid(CLAMPED_SLOPE * x)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.CLAMPED_SILU: clamped_silu,
}


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Over the last dimension."""
    if norm is None:
        return x
    if norm.shift is None:
        return F.rms_norm(x, x.shape[-1:], eps=norm.epsilon) * norm.scale.to(x)
    return F.layer_norm(x, x.shape[-1:], eps=norm.epsilon) * norm.scale.to(x) + norm.shift.to(x)


def rotate(x: Tensor, rope: Rope, rotations: Tensor) -> Tensor:
    """x is [row, head, head_size], and `rotations` is [row, 1, rope.width], from the Rope's table."""
    first, second = rope.pairs()
    cos, sin = rotations.chunk(2, dim=-1)
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def attention_weights(queries: Tensor, keys: Tensor, distances: Tensor, spec: AttentionSpec, is_causal: bool) -> Tensor:
    """[head, row, key]. `distances` is [row, key]: the row's position less the key's."""
    scores = queries @ keys.mT
    if spec.position_bias is not None:
        middle = spec.position_bias.shape[1] // 2
        scores += spec.position_bias.to(scores)[:, middle - distances]
    scores *= spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if is_causal:
        is_hidden = (distances < 0) | (distances >= (spec.window or torch.inf))
        scores.masked_fill_(is_hidden, -torch.inf)
    if spec.sinks is None:
        return scores.softmax(2)
    sinks = spec.sinks.to(scores)[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], dim=2).softmax(2)[..., :-1]


def choose_experts(scores: Tensor, op: Experts) -> tuple[Tensor, Tensor]:
    """[row, rank]: the chosen experts' weights, and their numbers."""
    if op.choice_biases is None:
        shares, chosen = scores.softmax(1).topk(op.top_k)
        epsilon = 0.0
    else:
        chosen = (scores.sigmoid() + op.choice_biases.to(scores)).topk(op.top_k).indices
        shares = scores.sigmoid().gather(1, chosen)
        epsilon = SIGMOID_EPSILON
    if op.renormalized:
        shares = shares / (shares.sum(1, keepdim=True) + epsilon)
    return shares if op.expert_scales is None else shares * op.expert_scales.to(shares)[chosen], chosen


def convolve(op: Convolve, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """One row's output, and the state after it."""
    recent = torch.cat([state, x[None]])
    return ACTIVATIONS[op.activation]((recent * op.taps.to(x)).sum(0) + op.bias.to(x)), recent[1:]


def delta_rule(
    spec: DeltaSpec,
    state: Tensor,  # [value head, key_size, value_size]
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: Tensor,
    strengths: Tensor,
    intervals: Tensor,
) -> tuple[Tensor, Tensor]:
    """One row's output, and the state after it."""

    def unit_heads(x: Tensor) -> Tensor:
        """[value head, 1, key_size]"""
        heads = x.view(-1, 1, spec.key_size)[spec.key_heads().to(x.device)]
        return heads * (heads.square().sum(2, keepdim=True) + UNIT_EPSILON).rsqrt()

    keys = unit_heads(keys)
    decays = torch.exp(-spec.decay_rates.to(state) * F.softplus(intervals + spec.interval_biases.to(state)))
    state = state * decays[:, None, None]
    errors = values.view(-1, 1, spec.value_size) - keys @ state
    state = state + keys.mT * (errors * strengths.sigmoid()[:, None, None])
    recalled = unit_heads(queries) @ state * spec.key_size**-0.5
    return normalize(recalled, spec.norm).flatten() * F.silu(gates), state
