"""How a matrix of weights lies on the card, and how a kernel reads it.

A plain one is [column, depth]. An int8 one goes along the depth in runs of two groups. A run's codes are GROUP int16
words, with the first group in their low bytes and the second in their high bytes, each plus 128. Its two float16
scales are one int32, and those lie as [run, column].

So the codes are loaded just as 16-bit weights are, and reach the tensor cores in the same order in every tile. And the
scales are wide enough for Triton to fetch them ahead.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ....arithmetic import ceil_div
from ....program import int8
from ....program.weight import Weight
from .functions import Tensor, below

GROUP = tl.constexpr(int8.GROUP)
RUN = tl.constexpr(2 * int8.GROUP)
# A byte put in the low bits of this float16, which is 1,024, adds its own value. That is faster than a conversion.
FLOAT_BITS = tl.constexpr(0x6400)
FLOAT_OF_ZERO = tl.constexpr(1024.0 + 128)


class CardWeight(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None  # if it is int8

    @staticmethod
    def allocate(stack: list[Weight], dtype: torch.dtype, device: torch.device) -> list["CardWeight"]:
        """Weights of one shape, end to end."""
        width = stack[0].width
        depth = stack[0].depth
        if dtype != torch.int8:
            plain = torch.empty(len(stack), width, depth, dtype=dtype, device=device)
            return [CardWeight(values, None) for values in plain]
        num_runs = ceil_div(depth, RUN.value)
        words = torch.empty(len(stack), width, num_runs * int8.GROUP, dtype=torch.int16, device=device)
        scales = torch.empty(len(stack), num_runs, width, dtype=torch.int32, device=device)
        return [CardWeight(*pair) for pair in zip(words, scales, strict=True)]

    def load(self, weight: Weight) -> None:
        if self.scales is None:
            self.values.copy_(weight.read_as(self.values.dtype))
            return
        padded = F.pad(weight.read().to(self.values.device), (0, -weight.depth % RUN.value))
        codes, scales = int8.quantize(padded)
        biased = codes.view(torch.uint8) ^ 128
        byte_pairs = biased.unflatten(1, (-1, 2)).mT.flatten(1)
        self.values.copy_(byte_pairs.view(torch.int16))
        self.scales.copy_(scales.view(torch.int32).T)


@triton.jit
def nth_weight(scales: Tensor, n: Tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> Tensor:
    """Of those that lie end to end: where its values and its scales start, in elements from the first's."""
    if scales is None:
        return n.to(tl.int64) * (WIDTH * DEPTH), 0
    else:
        NUM_SCALES: tl.constexpr = WIDTH * ((DEPTH + RUN - 1) // RUN)
        return n.to(tl.int64) * (NUM_SCALES * GROUP), n * NUM_SCALES


@triton.jit
def load_weights(
    weight: Tensor,
    scales: Tensor,
    columns: Tensor,
    in_width: Tensor,  # [column]
    start: Tensor,  # along the depth, a multiple of STEP
    STEP: tl.constexpr,  # of whole runs, if it is int8
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Tensor:
    """[column, STEP]. Past the depth they are zeros."""
    if scales is None:
        k = start + tl.arange(0, STEP)[None, :]
        inside = in_width[:, None] & below(k, DEPTH, STEP)
        values = tl.load(weight + columns[:, None].to(tl.int64) * DEPTH + k, inside, 0.0).to(DTYPE)
    else:
        # The axes are column, run, group and lane.
        NUM_RUNS: tl.constexpr = (DEPTH + RUN - 1) // RUN
        columns = columns[:, None, None, None]
        runs = start // RUN + tl.arange(0, STEP // RUN)[None, :, None, None]
        groups = tl.arange(0, 2)[None, None, :, None]
        lanes = tl.arange(0, GROUP)[None, None, None, :]
        inside = in_width[:, None, None, None] & below(runs, NUM_RUNS, STEP // RUN)
        words = tl.load(weight + columns.to(tl.int64) * (NUM_RUNS * GROUP) + (runs * GROUP + lanes), inside, 0)
        scale_pairs = tl.load(scales + runs * WIDTH + columns, inside, 0)

        scale = (scale_pairs >> (16 * groups)).to(tl.int16).to(tl.float16, bitcast=True)
        code_bytes = (words >> (8 * groups).to(tl.int16)) & 0xFF
        codes = (code_bytes | FLOAT_BITS).to(tl.float16, bitcast=True) - FLOAT_OF_ZERO
        if DTYPE == tl.float16:
            values = codes * scale
        else:
            values = (codes.to(tl.float32) * scale.to(tl.float32)).to(DTYPE)
        values = tl.reshape(values, (columns.shape[0], STEP))
    return values
