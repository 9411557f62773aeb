"""Even out channels that are far larger or smaller than their neighbours.

In integers a group of values shares one scale, so one large channel takes the others' bits. Multiplying a
channel by a factor on one side of a product, and dividing it on the other, leaves the product as it was.
"""

import torch
from torch import Tensor

from ...program.builder import Attend, Linear, Norm, Normalize, Op, Program, Store, Value

TOLERANCE = 4  # a channel within this factor of the usual size is left alone
LARGEST_FACTOR = 2.0**24
ROWS_AT_ONCE = 256  # so that the copies stay in the cache
TINY = 1e-30

# The rows of a table of attention's factors. A key's and a value's apply when it is stored.
KEY, VALUE, QUERY, OUTPUT = range(4)


def column_factors(*weights: Tensor) -> Tensor | None:
    """What to divide each column by, and multiply its input by. None if the columns are even already."""
    sums, peaks = torch.zeros(2, weights[0].shape[1])
    for rows in (rows for weight in weights for rows in weight.split(ROWS_AT_ONCE)):
        sizes = rows.to(torch.float32, copy=True).abs_()
        sizes /= sizes.sum(1, keepdim=True) + TINY  # a row has scales of its own, so its size does not count
        sums += sizes.sum(0)
        peaks = torch.maximum(peaks, sizes.amax(0))
    # A column shrinks if it is large on the whole, but only to the size of the others' peaks, which set the scales.
    # It grows only if none of its weights is large.
    excess = sums / (TOLERANCE * sums.median())
    factors = torch.where(excess > 1, power_of_two(excess), beyond_tolerance(peaks / peaks.median()).clamp(max=1))
    return factors if (factors != 1).any() else None


def attention_factors(program: Program) -> dict[Op, Tensor]:
    """[KEY to OUTPUT, key-value head, head_size] for each Store and Attend whose cache would be uneven."""
    producers = {op.out: op for op in program.ops}
    latest: dict[tuple[int, bool], Store] = {}  # by layer, and whether it is an encoder's
    factors: dict[Op, Tensor] = {}
    for index, op in enumerate(program.ops):
        if isinstance(op, Store):
            latest[op.layer, index < program.num_encoder_ops] = op
        elif isinstance(op, Attend):
            store = latest[op.layer, op.over_input]
            if (table := factors_of(program, producers, store, op)) is not None:
                factors[store] = factors[op] = table
    return factors


def factors_of(program: Program, producers: dict[Value, Op], store: Store, attend: Attend) -> Tensor | None:
    counts = [program.num_heads, program.num_kv_heads, program.num_kv_heads]
    queries, keys, values = output_sizes(producers, store.x).view(-1, program.head_size).split(counts)
    if attend.x is not store.out:  # cross attention
        queries = output_sizes(producers, attend.x).view(-1, program.head_size)
    queries = after_norm(queries, store.query_norm).unflatten(0, (len(keys), -1)).amax(1)
    keys = after_norm(keys, store.key_norm)
    if program.frequencies is not None:  # RoPE mixes each channel with one in the other half
        queries, keys = (torch.maximum(each, each.roll(program.head_size // 2, 1)) for each in (queries, keys))
    # A score's error grows with the query's norm times the key's, which is least when the two are alike.
    for_keys = beyond_tolerance((relative(keys) / relative(queries)).sqrt())
    for_values = beyond_tolerance(relative(values))
    if (for_keys == 1).all() and (for_values == 1).all():
        return None
    return torch.stack([1 / for_keys, 1 / for_values, for_keys, for_values])


def output_sizes(producers: dict[Value, Op], value: Value) -> Tensor:
    """How large each output of a product is, if its input is as large as the norm before it makes it."""
    op = producers[value]
    assert isinstance(op, Linear)
    before = producers[op.x]
    norm = op.norm or (before.norm if isinstance(before, Normalize) else None)
    inputs = torch.ones(op.weight.depth) if norm is None else sizes_from(norm, torch.ones(1))
    sizes = torch.cat([(rows * inputs).norm(dim=1) for rows in op.weight.read().split(ROWS_AT_ONCE)])
    return sizes if op.bias is None else sizes.hypot(op.bias)


def after_norm(heads: Tensor, norm: Norm | None) -> Tensor:
    return heads if norm is None else sizes_from(norm, heads * (heads.square().mean(1, keepdim=True) + TINY).rsqrt())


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
