"""The sampler, said plainly. The tuned ones compute the same without sorting."""

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, Result
from ..noise import NOISE_RANGE, noise_bits


def sample(logits: Tensor, history: Tensor, batch: Batch, index: int, result: Result) -> None:
    """Fill in sample `index` of the result. `history` is its sequence's tokens so far."""
    settings = batch.sampling[index]
    if not logits.isfinite().all():
        result.logprobs[index] = np.nan
        return
    token = batch.targets[index]
    if token < 0:
        token = draw(adjust(logits, history, batch, index), settings, position=len(history) - 1)
    result.tokens[index] = token

    num_top = settings["num_top"]
    if num_top >= 0:
        logprobs = logits.log_softmax(0)
        top = logits.argsort(descending=True, stable=True)[:num_top]
        result.logprobs[index] = logprobs[token]
        result.top_tokens[index, :num_top] = top.numpy()
        result.top_logprobs[index, :num_top] = logprobs[top].numpy()


def adjust(logits: Tensor, history: Tensor, batch: Batch, index: int) -> Tensor:
    """Apply the penalties, then the bias, then the mask."""
    settings = batch.sampling[index]
    logits = logits.clone()
    seen = logits[history]
    penalty = float(settings["repetition_penalty"])
    logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)

    counts = history[settings["num_prompt"] :].bincount(minlength=len(logits))
    logits -= counts * float(settings["frequency_penalty"]) + (counts > 0) * float(settings["presence_penalty"])
    if bias := batch.biases.get(index):
        logits[bias.tokens] += torch.from_numpy(bias.values)
    if index in batch.masks:
        allowed = np.unpackbits(batch.masks[index].view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -torch.inf
    return logits


def draw(logits: Tensor, settings: np.void, position: int) -> int:
    """Apply temperature, top-k, top-p and min-p, in that order, and draw by Gumbel-max. Tied tokens stay together."""
    if settings["temperature"] == 0:
        return int(logits.argmax())
    logits = (logits.double() - logits.max()) / float(settings["temperature"])
    if top_k := int(settings["top_k"]):
        logits[logits < logits.topk(top_k).values[-1]] = -torch.inf

    ranked = logits.sort(descending=True).values
    mass_so_far = ranked.softmax(0).cumsum(0)
    last_in_nucleus = int((mass_so_far[:-1] < float(settings["top_p"])).sum())
    logits[logits < ranked[last_in_nucleus]] = -torch.inf
    logits[logits.exp() < float(settings["min_p"])] = -torch.inf

    bits = noise_bits(int(settings["seed_low"]), int(settings["seed_high"]), position, torch.arange(len(logits)))
    uniform = (bits.double() + 0.5) / NOISE_RANGE
    exponential = -torch.log1p(-uniform)
    return int((logits - exponential.log()).argmax())
