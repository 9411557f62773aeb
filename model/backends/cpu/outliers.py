"""Even out channels that are far larger or smaller than their neighbours.

In integers a group of values shares one scale, so one large channel takes the others' bits. Multiplying a
channel by a factor on one side of a product, and dividing it on the other, leaves the product as it was.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...program.ops import Attend, Linear, Norm, Normalize, Op, Store, Value
from ...program.program import Program
from ...program.rope import Rope
from ...program.weight import Weight

TOLERANCE = 4  # a channel within this factor of the usual size is left alone
LARGEST_FACTOR = 2.0**24
ROWS_AT_ONCE = 256  # so that the copies stay in the cache
DEVIATIONS_IN_RANGE = 4.5  # from the least to the greatest of a few dozen normal values
TINY = 1e-30


class HeadFactors(NamedTuple):
    """What the cache's channels are divided by: [key-value head, head_size]. The queries and outputs make up for it."""

    keys: Tensor
    values: Tensor


def column_factors(*weights: Tensor) -> Tensor | None:
    """What to divide each column by, and multiply its input by. None if the columns are even already."""
    sums = torch.zeros(weights[0].shape[1])
    peaks = torch.zeros(weights[0].shape[1])
    for rows in (rows for weight in weights for rows in weight.split(ROWS_AT_ONCE)):
        sizes = rows.to(torch.float32, copy=True).abs_()
        sizes /= sizes.sum(1, keepdim=True) + TINY  # a row has scales of its own, so its size does not count
        sums += sizes.sum(0)
        peaks = torch.maximum(peaks, sizes.amax(0))
    # A column shrinks if it is large on the whole, but only to the size of the others' peaks, which set the scales.
    # It grows only if none of its weights is large.
    excess = sums / (TOLERANCE * sums.median())
    growth = beyond_tolerance(peaks / peaks.median()).clamp(max=1)
    factors = torch.where(excess > 1, power_of_two(excess), growth)
    return factors if (factors != 1).any() else None


def attention_factors(program: Program) -> dict[Op, HeadFactors | None]:
    """For each Store and Attend. None if its part of the cache is even already."""
    sizes = ChannelSizes(program)
    encoder = set(program.encoder)
    latest: dict[tuple[int, bool], Store] = {}  # by layer, and whether it is an encoder's
    factors: dict[Op, HeadFactors | None] = {}
    for op in program.ops:
        if isinstance(op, Store) and op.keys:
            latest[op.layer, op in encoder] = op
        elif isinstance(op, Attend):
            store = latest[op.layer, op.over_input or op in encoder]
            if store not in factors:  # its first reader decides
                factors[store] = head_factors(sizes, store, op)
            factors[op] = factors[store]
    return factors


class ChannelSizes:
    """Guesses how large each channel of a value is, from the weights alone."""

    def __init__(self, program: Program) -> None:
        self.producers = {op.out: op for op in program.ops}
        self.known: dict[Value, Tensor] = {}

    def of(self, value: Value) -> Tensor:
        if value.whole not in self.known:
            self.known[value.whole] = self._of_output(self.producers[value.whole])
        return self.known[value.whole][value.start : value.start + value.width]

    def _of_output(self, op: Op) -> Tensor:
        if isinstance(op, Normalize):
            return after_norm(self.of(op.x)[None], op.norm)[0]
        if not isinstance(op, Linear) or op.gated:
            return torch.ones(op.out.width)
        # A product's input is taken to be as large as the norm before it makes it.
        before = self.producers[op.x.whole]
        norm = op.norm or (before.norm if isinstance(before, Normalize) and not op.x.slice_of else None)
        inputs = torch.ones(op.weight.depth) if norm is None else sizes_from(norm, torch.ones(1))
        sizes = output_sizes(op.weight, inputs)
        return sizes if op.bias is None else sizes.hypot(op.bias)


def output_sizes(weight: Weight, inputs: Tensor) -> Tensor:
    if not weight.parts:
        return torch.cat([(rows * inputs).norm(dim=1) for rows in weight.read().split(ROWS_AT_ONCE)])
    # A group's scale says how large its weights are, with no need to dequantize them.
    if weight.input_order is not None:
        inputs = inputs[weight.input_order]
    sizes = []
    for part in weight.parts:
        form = part.format
        levels = form.table or (0, 2**form.bits - 1)
        usual_level = (max(levels) - min(levels)) / DEVIATIONS_IN_RANGE
        by_group = F.pad(inputs, (0, -len(inputs) % form.group)).view(-1, form.group).norm(dim=1)
        for start in range(0, part.width, ROWS_AT_ONCE):
            scales = part.read(start, min(start + ROWS_AT_ONCE, part.width)).group_scales()
            sizes.append(usual_level * (scales * by_group).norm(dim=1))
    return torch.cat(sizes)


def head_factors(sizes: ChannelSizes, store: Store, attend: Attend) -> HeadFactors | None:
    assert store.keys and store.values
    spec = store.spec
    is_cross_attention = attend.queries is not store.out
    queries = sizes.of(attend.queries if is_cross_attention else store.queries).view(-1, spec.head_size)
    queries = after_norm(queries, spec.query_norm).unflatten(0, (spec.num_kv_heads, -1)).amax(1)
    keys = after_norm(sizes.of(store.keys).view(-1, spec.head_size), spec.key_norm)
    values = after_norm(sizes.of(store.values).view(-1, spec.head_size), spec.value_norm)
    if spec.rope:
        queries = after_rope(queries, spec.rope)
        keys = after_rope(keys, spec.rope)
    # A score's error grows with the query's norm times the key's, which is least when the two are alike.
    for_keys = beyond_tolerance((relative(keys) / relative(queries)).sqrt())
    for_values = beyond_tolerance(relative(values))
    if (for_keys == 1).all() and (for_values == 1).all():
        return None
    return HeadFactors(for_keys, for_values)


def after_rope(heads: Tensor, rope: Rope) -> Tensor:
    """Either channel of a pair may become as large as the other."""
    first, second = rope.pairs()
    rotated = heads.clone()
    rotated[:, first] = rotated[:, second] = torch.maximum(heads[:, first], heads[:, second])
    return rotated


def after_norm(heads: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return heads
    mean_square = heads.square().mean(1, keepdim=True)
    return sizes_from(norm, heads * (mean_square + TINY).rsqrt())


def sizes_from(norm: Norm, normed: Tensor) -> Tensor:
    scaled = (normed * norm.scale).abs()
    return scaled if norm.shift is None else scaled.hypot(norm.shift)


def relative(heads: Tensor) -> Tensor:
    return (heads + TINY) / (heads.median(1, keepdim=True).values + TINY)


def beyond_tolerance(factors: Tensor) -> Tensor:
    is_outlier = (factors > TOLERANCE) | (factors < 1 / TOLERANCE)  # and NaN is neither
    return torch.where(is_outlier, power_of_two(factors), 1)


def power_of_two(factors: Tensor) -> Tensor:
    """The nearest, which changes only a weight's exponent."""
    return factors.clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR).log2().round().exp2()
