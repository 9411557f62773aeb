"""A whole model: its ops, and what follows from them."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..batch import Task
from .ops import Attend, AttentionSpec, Embed, Experts, Linear, Op, Recurrent, Store, Value, inputs
from .weight import Weight


@dataclass(frozen=True)
class Program:
    """A step runs either the encoder's ops or the decoder's. Most models have only one of the two."""

    encoder: list[Op]
    decoder: list[Op]
    max_positions: int
    task: Task = "generate"
    start_token: int | None = None  # follows an encoder's input, if a decoder does
    overflows_float16: bool = False  # in its activations
    layer_outputs: list[Value] = field(default_factory=list)  # for inspection; an optimized Program has none

    @cached_property
    def ops(self) -> list[Op]:
        return self.encoder + self.decoder

    def stage(self, encodes: bool) -> list[Op]:
        return self.encoder if encodes else self.decoder

    @property
    def output(self) -> Value:
        """The logits or, with no decoder, each input's vector."""
        return self.ops[-1].out

    @property
    def vocab_size(self) -> int:
        return next(op.tokens.width for op in self.ops if isinstance(op, Embed))

    @cached_property
    def cache_layers(self) -> list[AttentionSpec]:
        """The spec that gives each layer of the cache its shape."""
        specs = {op.layer: op.spec for op in self.ops if isinstance(op, Store) and op.keys}
        return [specs[layer] for layer in range(len(specs))]

    @cached_property
    def attentions(self) -> list[Attend]:
        return [op for op in self.ops if isinstance(op, Attend)]

    @cached_property
    def attends_on_samples(self) -> bool:
        """Whether some attention is computed only for the rows that are sampled."""
        return any(op.out.selected for op in self.attentions)

    @cached_property
    def recurrences(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def cache_width(self) -> int:
        """How many numbers the cache holds for each token."""
        return sum(2 * spec.kv_width for spec in self.cache_layers)

    @cached_property
    def weights(self) -> list[Weight]:
        """Every matrix, a tied one only once."""
        products = [op.weight for op in self.ops if isinstance(op, Linear)]
        experts = [weight for op in self.ops if isinstance(op, Experts) for weight in op.ups + op.downs]
        tables = [op.tokens for op in self.ops if isinstance(op, Embed)]
        return list(dict.fromkeys(products + experts + tables))

    @property
    def is_bfloat16(self) -> bool:
        return all(weight.dtype == torch.bfloat16 for weight in self.weights)

    def assign_buffers(self) -> dict[Value, Value]:
        """Map each op's output to the first value that used its memory. An output never overlaps its op's inputs."""
        last_reader = {value.whole: op for op in self.ops for value in inputs(op).values()}
        owners: dict[Value, Value] = {}
        free: list[Value] = []
        for op in self.ops:
            fitting = [old for old in free if old.width == op.out.width and old.selected == op.out.selected]
            if fitting:
                free.remove(fitting[-1])
            owners[op.out] = fitting[-1] if fitting else op.out
            read = dict.fromkeys(value.whole for value in inputs(op).values())
            free += [owners[value] for value in read if last_reader[value] is op]
        return owners
