"""--quantize int4: round a model's weights as they are read, so that it runs as a quantized file does."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arithmetic import ceil_div
from .int8 import SMALLEST_SCALE
from .ops import Activation, Embed, Experts, Linear, Norm, Op
from .optimize import optimize
from .program import Program
from .quantized import Format, Quantized, QuantizedPart
from .weight import Weight

# The feed-forward layers' first products are about half of a model. A bit counts for most in the output head.
WIDENING_BITS = 4
USUAL_BITS = 5
HEAD_BITS = 6

GROUP = 32
SPAN = 256
LARGEST_MULTIPLIER = 127
OVERSHOOTS = (0.0, -0.5, 0.5)  # to try: how far past the lowest level a group's peak falls
LEAST_IMPORTANCE = 0.05  # of an input, to the mean
TINY = 1e-20


def with_rounded_weights(program: Program) -> Program:
    """For a Program as traced. Routers stay as they are, and so do weights that are quantized already."""
    fused_ops = optimize(program).ops
    scores = {op.scores for op in fused_ops if isinstance(op, Experts)}
    new: dict[Weight, Weight] = {}
    for op in fused_ops:
        match op:
            case Embed():
                new[op.tokens] = rounded(op.tokens, USUAL_BITS)  # if it is tied, the head replaces this
            case Linear() if op.weight.width == program.vocab_size:
                new[op.weight] = rounded(op.weight, HEAD_BITS, op.norm)
            case Linear() if op.out not in scores:
                bits = USUAL_BITS if op.activation == Activation.NONE else WIDENING_BITS
                new[op.weight] = rounded(op.weight, bits, op.norm)
            case Experts():
                new |= {up: rounded(up, WIDENING_BITS) for up in op.ups}
                new |= {down: rounded(down, USUAL_BITS) for down in op.downs}

    def changed(op: Op) -> Op:
        match op:
            case Embed():
                return replace(op, tokens=new[op.tokens])
            case Linear():
                return replace(op, weight=new.get(op.weight, op.weight))
            case Experts():
                return replace(op, ups=[new[up] for up in op.ups], downs=[new[down] for down in op.downs])
        return op

    return replace(program, encoder=list(map(changed, program.encoder)), decoder=list(map(changed, program.decoder)))


def rounded(weight: Weight, bits: int, norm: Norm | None = None) -> Weight:
    """`norm` is the one before it. The more that enlarges an input, the more that input's errors count."""
    if weight.parts:
        return weight
    form = Format(bits, GROUP, SPAN, zero=2 ** (bits - 1), has_multipliers=True)
    importance = torch.ones(weight.depth)
    if norm:
        squares = norm.scale.square()
        importance = squares / (squares.mean() + TINY) + LEAST_IMPORTANCE
    whole: Tensor | None = None  # held from its first rows to its last, because a read may copy all of it

    def read(start: int, end: int) -> Quantized:
        nonlocal whole
        matrix = weight.read() if whole is None else whole
        whole = matrix if end < weight.width else None
        return quantize(matrix[start:end], form, importance.to(matrix.device))

    return Weight.quantized(QuantizedPart(form, weight.width, read), weight.depth, weight.dtype)


def quantize(rows: Tensor, form: Format, importance: Tensor) -> Quantized:
    depth = rows.shape[1]
    groups = in_groups(rows)
    wanted = best_scales(groups, form, in_groups(importance[None])).view(len(rows), -1, SPAN // GROUP)
    scales = (wanted.abs().amax(2, keepdim=True) / LARGEST_MULTIPLIER + SMALLEST_SCALE).half()
    multipliers = (wanted / scales).round()
    levels = nearest_levels(groups, (multipliers * scales).flatten(1)[..., None] + TINY, form)
    return Quantized(
        form,
        codes=levels.add_(form.zero).to(torch.uint8).flatten(1)[:, :depth],
        scales=scales[..., 0],
        multipliers=multipliers.to(torch.int8).flatten(1)[:, : ceil_div(depth, GROUP)],
    )


def in_groups(rows: Tensor) -> Tensor:
    """float32 [row, group, GROUP], padded with zeros to whole spans."""
    return F.pad(rows.float(), (0, -rows.shape[1] % SPAN)).contiguous().unflatten(1, (-1, GROUP))


def best_scales(groups: Tensor, form: Format, importance: Tensor) -> Tensor:
    """[row, group, 1]. There is one more level below zero than above, so a scale's sign puts its group's peak there."""
    least = groups.amin(2, keepdim=True)
    most = groups.amax(2, keepdim=True)
    peaks = torch.where(most > -least, most + TINY, least - TINY)
    best = torch.zeros_like(peaks)
    best_gain = torch.zeros_like(peaks)
    for overshoot in OVERSHOOTS:
        levels = nearest_levels(groups, peaks / -(form.zero + overshoot), form)
        weighted = levels * importance
        # The least-squares scale for these levels, and how much of the squared error it takes away.
        agreement = (weighted * groups).sum(2, keepdim=True)
        scales = agreement / ((weighted * levels).sum(2, keepdim=True) + TINY)
        gain = scales * agreement
        best = torch.where(gain < best_gain, best, scales)  # a NaN gets through, to show in the logits
        best_gain = torch.maximum(gain, best_gain)
    return best


def nearest_levels(groups: Tensor, scales: Tensor, form: Format) -> Tensor:
    return (groups / scales).round_().clamp_(-form.zero, form.zero - 1)
