"""Look inside a decoder-only model: one head's attention, and each layer's best guess at the next token."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...batch import lone_batch
from ...options import BackendOptions, Quantization
from ...program.builder import Attend, Linear, Program, Store
from .backend import BLOCK_SIZE, ReferenceBackend, normalize


class Inspection(NamedTuple):
    attention: list[list[float]]  # [query][key]
    lens: list[tuple[int, float]]  # a token and its probability, for each layer


def inspect(program: Program, tokens: list[int], layer: int, head: int, quantize: Quantization) -> Inspection:
    """It holds one weight at a time, and stays off any GPU."""
    options = BackendOptions(quantize=quantize, max_context=len(tokens), cache_tokens=len(tokens))
    backend = ReferenceBackend(program, options, torch.device("cpu"), keep_weights=False)
    batch, ops = lone_batch(tokens, 0, len(tokens), len(tokens) - 1, BLOCK_SIZE), program.ops
    attend, last = [op for op in ops if isinstance(op, Attend)][layer], ops[-1]
    assert isinstance(last, Linear)
    # A layer's output is what the next layer's attention, or the head, reads.
    readers = [op for op, then in pairwise(ops) if isinstance(op, Linear) and isinstance(then, Store)]
    outputs, streams = {op.x for op in [*readers[1:], last]}, []
    for op, out in zip(ops[:-1], backend.forward(batch), strict=False):
        if op.out in outputs:
            streams.append(out[-1].clone())
        elif op.out is attend.x:
            attention = backend.attention(attend, out, batch, 0)[0][head]
    best = F.linear(normalize(torch.stack(streams), last.norm), backend.read(last.weight)).softmax(1).max(1)
    return Inspection(attention.tolist(), list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
