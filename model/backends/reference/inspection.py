"""Look inside a decoder-only model: one head's attention, and each layer's best guess at the next token."""

from typing import NamedTuple

import torch

from ...batch import lone_batch
from ...options import BackendOptions, Quantization
from ...program.ops import Select
from ...program.program import Program
from .backend import BLOCK_SIZE, ReferenceBackend


class Inspection(NamedTuple):
    attention: list[list[float]]  # [query][key]
    lens: list[tuple[int, float]]  # a token and its probability, for each layer


def inspect(program: Program, tokens: list[int], layer: int, head: int, quantize: Quantization) -> Inspection:
    """The Program is as traced, not optimized. It holds one weight at a time, and stays off any GPU."""
    options = BackendOptions(quantize=quantize, max_context=len(tokens), cache_tokens=len(tokens))
    backend = ReferenceBackend(program, options, torch.device("cpu"), keep_weights=False)
    batch = lone_batch(tokens, start=0, end=len(tokens), first_sampled=len(tokens) - 1, block_size=BLOCK_SIZE)
    ops = program.ops
    selection = next(index for index, op in enumerate(ops) if isinstance(op, Select))

    attention = program.attentions[layer]
    last_rows = []
    for op, out in zip(ops, backend.forward(ops[:selection], batch), strict=False):
        if op.out in program.layer_outputs:
            last_rows.append(out[-1].clone())
        if op is attention:
            weights, _ = backend.attention(attention, batch, sequence=0)

    # The logit lens: what follows the selection is the output head, and every layer's output goes through it.
    backend.write(ops[selection].out, torch.stack(last_rows))
    *_, logits = backend.forward(ops[selection + 1 :], batch)
    best = logits.softmax(1).max(1)
    lens = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return Inspection(weights[head].tolist(), lens)
