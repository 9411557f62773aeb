"""Every op and the sampler in plain torch and float32, on any device: the oracle for the tuned back ends."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import MAX_TOP_LOGPROBS, Batch, Result
from ...checkpoint.reader import Weight
from ...options import BackendOptions
from ...program.builder import Activation, Attend, Embed, Experts, Linear, Norm, Normalize, Pool, Program, Store, Value
from ...program.int8 import rounded
from ..noise import NOISE_RANGE, noise_bits
from ..progress import with_progress
from ..resources import free_memory, has_gpu, plan_capacity

BLOCK_SIZE = 16
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
}


class ReferenceBackend:
    overlaps = False

    def __init__(
        self, program: Program, options: BackendOptions, device: torch.device | None = None, keep_weights: bool = True
    ) -> None:
        """Without `keep_weights`, each weight is read when it is used, and takes no memory in between."""
        self.program, self.is_quantized = program, options.quantize == "int8"
        self.device = device or torch.device("cuda" if has_gpu() else "cpu")
        self.capacity = plan_capacity(
            program,
            replace(options, quantize="none"),  # it only rounds as int8 does, and keeps float32
            item_size=4,
            block_size=BLOCK_SIZE,
            max_rows=256,
            max_samples=128,
            free_bytes=free_memory(self.device, options) if keep_weights else sys.maxsize,
            cache_share=0.25,
        )
        self.weights: dict[Weight, Tensor] = {}
        if keep_weights:
            self.weights = {weight: self.read(weight) for weight in with_progress(program.weights)}
        self.rotations = program.rotations(self.capacity.max_context)
        self.owners = program.assign_buffers()
        slots = self.capacity.num_blocks, BLOCK_SIZE
        shape = *slots, program.num_layers, 2, program.num_kv_heads, program.head_size
        self.cache = torch.empty(shape, device=self.device)
        self.history = torch.empty(slots, dtype=torch.int64, device=self.device)

    def launch(self, batch: Batch) -> Callable[[], Result]:
        for source, target in batch.copies:
            self.cache[target], self.history[target] = self.cache[source], self.history[source]
        for out in self.forward(batch):
            logits = out
        if self.program.task != "generate":
            return lambda: Result.of_vectors(logits.cpu().numpy())
        shape = len(batch.sample_rows), MAX_TOP_LOGPROBS
        result = Result(np.zeros(shape[0], int), np.zeros(shape[0]), np.zeros(shape, int), np.zeros(shape))
        for index, row in enumerate(batch.sample_rows):
            history = self.history[self._slots(batch, row, np.arange(batch.positions[row] + 1))]
            sample(logits[index].cpu(), history.cpu(), batch, index, result)
        return lambda: result

    def forward(self, batch: Batch) -> Iterator[Tensor]:
        """Yield each op's output."""
        buffers: dict[Value, Tensor] = {}

        def read(value: Value, out: Value) -> Tensor:
            rows = buffers[self.owners[value]]
            return rows[batch.sample_rows] if out.selected and not value.selected else rows

        for op in self.program.stage(batch.encodes):
            match op:
                case Embed():
                    out = self._embed(op, batch)
                case Linear():
                    out = self._linear(op, read(op.x, op.out)) + (read(op.residual, op.out) if op.residual else 0)
                case Store():
                    out = self._store(op, read(op.x, op.out), batch)
                case Attend():
                    out = self._attend(op, read(op.x, op.out), batch)
                case Normalize():
                    out = normalize(read(op.x, op.out), op.norm)
                case Pool():
                    texts = read(op.x, op.x).split(np.diff(batch.sequence_starts).tolist())
                    out = torch.stack([rows.mean(0) if op.mean else rows[0] for rows in texts])
                case Experts():
                    out = read(op.residual, op.out) + self._experts(op, read(op.x, op.out), read(op.scores, op.out))
            buffers[self.owners[op.out]] = out
            yield out

    def read(self, weight: Weight) -> Tensor:
        if self.weights:
            return self.weights[weight]
        tensor = weight.read().to(self.device)
        return rounded(tensor) if self.is_quantized else tensor.float()

    def _slots(self, batch: Batch, rows: int | slice, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return batch.block_tables[batch.table_starts[rows] + positions // BLOCK_SIZE], positions % BLOCK_SIZE

    def _embed(self, op: Embed, batch: Batch) -> Tensor:
        tokens = torch.tensor(batch.tokens, dtype=torch.int64, device=self.device)
        self.history[self._slots(batch, slice(None), batch.positions)] = tokens
        x = self.read(op.tokens)[tokens]
        return x if op.positions is None else x + op.positions[batch.positions].to(x)

    def _linear(self, op: Linear, x: Tensor) -> Tensor:
        y = F.linear(normalize(x, op.norm), self.read(op.weight), None if op.bias is None else op.bias.to(x))
        if op.gated:
            return ACTIVATIONS[op.activation](y[:, : op.out.width]) * y[:, op.out.width :]
        return ACTIVATIONS[op.activation](y)

    def _experts(self, op: Experts, x: Tensor, scores: Tensor) -> Tensor:
        shares, chosen = scores.softmax(1).topk(op.top_k)
        shares, out = shares / shares.sum(1, keepdim=True) if op.renormalized else shares, torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            gate, up = F.linear(x[rows], self.read(op.ups[expert])).chunk(2, dim=1)
            y = F.linear(ACTIVATIONS[op.activation](gate) * up, self.read(op.downs[expert]))
            out[rows] += shares[rows, ranks, None] * y
        return out

    def _store(self, op: Store, x: Tensor, batch: Batch) -> Tensor:
        program = self.program
        counts = [program.num_heads, program.num_kv_heads, program.num_kv_heads]
        queries, keys, values = x.unflatten(1, (-1, program.head_size)).split(counts, dim=1)
        queries, keys = normalize(queries, op.query_norm), normalize(keys, op.key_norm)
        if self.rotations is not None:
            rotations = self.rotations[batch.positions, None].to(x)
            queries, keys = rotate(queries, rotations), rotate(keys, rotations)
        blocks, offsets = self._slots(batch, slice(None), batch.positions)
        self.cache[:, :, op.layer][blocks, offsets] = torch.stack([keys, values], dim=1)
        return queries.flatten(1)

    def _attend(self, op: Attend, x: Tensor, batch: Batch) -> Tensor:
        mixed = [
            torch.matmul(*self.attention(op, x, batch, sequence)) for sequence in range(len(batch.sequence_starts) - 1)
        ]
        return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1)

    def attention(self, op: Attend, x: Tensor, batch: Batch, sequence: int) -> tuple[Tensor, Tensor]:
        """One sequence's weights, [head, row, key], and the values that they weigh, [head, key, head_size]."""
        program, (start, end) = self.program, batch.sequence_starts[sequence : sequence + 2]
        split = 0 if batch.input_lengths is None else batch.input_lengths[start]
        seen = np.arange(split) if op.over_input else np.arange(split, batch.positions[end - 1] + 1)
        stored = self.cache[:, :, op.layer][self._slots(batch, start, seen)].permute(1, 2, 0, 3)
        keys, values = stored.repeat_interleave(program.num_heads // program.num_kv_heads, dim=1)
        scores = x[start:end].unflatten(1, (-1, program.head_size)).transpose(0, 1) @ keys.mT
        distance = torch.from_numpy(batch.positions[start:end, None] - seen).to(self.device)
        if op.bias is not None:
            scores += op.bias.to(x)[:, program.max_positions - distance]
        visible = (distance >= 0) & (distance < op.window) | op.over_input
        return (scores * op.scale).masked_fill(~visible, -torch.inf).softmax(2), values


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.shift is None:
        return F.rms_norm(x, x.shape[-1:], norm.scale.to(x), norm.epsilon)
    return F.layer_norm(x, x.shape[-1:], norm.scale.to(x), norm.shift.to(x), norm.epsilon)


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, dim=-1), rotations.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def sample(logits: Tensor, history: Tensor, batch: Batch, index: int, result: Result) -> None:
    """Fill in row `index` of the result."""
    settings, token = batch.sampling[index], batch.targets[index]
    if not logits.isfinite().all():
        result.logprobs[index] = np.nan
        return
    if token < 0:
        token = draw(adjust(logits, history, batch, index), settings, len(history) - 1)
    result.tokens[index] = token
    if (num_top := settings["num_top"]) >= 0:
        logprobs = logits.log_softmax(0)
        top = logits.argsort(descending=True, stable=True)[:num_top]
        result.logprobs[index] = logprobs[token]
        result.top_tokens[index, :num_top], result.top_logprobs[index, :num_top] = top.numpy(), logprobs[top].numpy()


def adjust(logits: Tensor, history: Tensor, batch: Batch, index: int) -> Tensor:
    """Apply the penalties, then the bias, then the mask."""
    settings, logits = batch.sampling[index], logits.clone()
    seen, penalty = logits[history], float(settings["repetition_penalty"])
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
    last = int((ranked.softmax(0).cumsum(0)[:-1] < float(settings["top_p"])).sum())
    logits[(logits < ranked[last]) | (logits.exp() < float(settings["min_p"]))] = -torch.inf
    bits = noise_bits(int(settings["seed_low"]), int(settings["seed_high"]), position, torch.arange(len(logits)))
    waits = -torch.log1p(-(bits.double() + 0.5) / NOISE_RANGE)
    return int((logits - waits.log()).argmax())
