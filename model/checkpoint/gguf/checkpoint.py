"""A GGUF model's tensors, under the names and in the layouts that the architectures expect."""

import math

import torch

from ...errors import StartupError
from ...program.weight import Weight
from ..pooling import Pooling
from ..reader import NO_FOLDER, Checkpoint
from .families import FAMILIES
from .header import StoredTensor
from .metadata import shown
from .model import GgufModel
from .rope import ROPE_TENSORS
from .tensor_names import stored_name
from .weights import as_weight

HEAD = "output.weight"
PLAIN_NORM = "ssm_norm.weight"  # the one of Qwen3.5's that is not centered on zero
UNUSED_T5_BIAS = "dec.blk.0.cross_attn_rel_b.weight"  # the first checkpoints have it, and transformers ignores it


class GgufCheckpoint(Checkpoint):
    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.family = FAMILIES[model.architecture]
        self.folder = NO_FOLDER
        self.config = model.config
        self.files = []
        self.dtype = torch.bfloat16 if self.family.overflows_float16 else torch.float16
        self.unused = model.tensors.keys() - {*ROPE_TENSORS, UNUSED_T5_BIAS}

    def has(self, name: str) -> bool:
        key, _ = stored_name(name, self.family.names)
        return key in self.model.tensors

    def matrix(self, name: str, width: int, depth: int, transposed: bool = False) -> Weight:
        """The converter has already turned any that was transposed."""
        key, tensor = self._find(name, width, depth)
        return as_weight(tensor, self.dtype, self._interleaved_head_size(key))

    def stack(
        self,
        name: str,
        count: int,
        width: int,
        depth: int,
        transposed: bool | None = None,
        order: torch.Tensor | None = None,
    ) -> list[Weight]:
        """The converter has already turned any that were transposed, and put their outputs in order."""
        _, stack = self._find(name, count, width, depth)
        return [as_weight(stack.rows(index * width, (index + 1) * width), self.dtype) for index in range(count)]

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name.endswith("o_proj.bias") and not self.has(name):  # a file may have only the other three biases
            return torch.zeros(shape)
        is_convolution = len(shape) == 3  # a file leaves out the axis of its one input channel
        key, tensor = self._find(name, *(shape[::2] if is_convolution else shape))
        values = as_weight(tensor, self.dtype).read().float().reshape(shape)
        if head_size := self._interleaved_head_size(key):
            values = values.view(-1, head_size // 2, 2).transpose(1, 2).flatten()
        if self.family.adds_one_to_norms and key.endswith("norm.weight") and not key.endswith(PLAIN_NORM):
            values -= 1
        if name.endswith(".A_log"):  # a file has -exp(A_log)
            if not (values <= 0).all():
                raise StartupError(f"{self.model} is damaged: tensor {key} is not negative")
            values = (-values).log()
        return values

    def table_and_head(self, name: str, vocab_size: int, width: int, tied: bool) -> tuple[Weight, Weight]:
        """A file with no head of its own has a tied one."""
        table = self.matrix(name, vocab_size, width)
        if HEAD not in self.model.tensors:
            return table, table
        return table, as_weight(self._take(HEAD, vocab_size, width), self.dtype)

    def pooling(self) -> Pooling:
        return self.model.pooling()

    def check_all_used(self) -> None:
        if self.unused:
            raise StartupError(f"tensor {shown(min(self.unused))} in {self.model} is not supported")

    def _find(self, name: str, *shape: int) -> tuple[str, StoredTensor]:
        key, expert = stored_name(name, self.family.names)
        if key is None:
            raise StartupError(f"{self.model} has no tensor for {name}")
        if expert is None:
            return key, self._take(key, *shape)
        own_key = key.replace("_exps", f".{expert}")  # the first Mixtral files have a tensor for each expert
        if own_key in self.model.tensors:
            return own_key, self._take(own_key, *shape)
        stack = self._take(key, self.config["num_experts"], *shape)
        num_rows = math.prod(shape[:-1])
        return key, stack.rows(expert * num_rows, (expert + 1) * num_rows)

    def _take(self, key: str, *shape: int) -> StoredTensor:
        if key not in self.model.tensors:
            raise StartupError(f"{self.model} has no tensor {key}")
        tensor = self.model.tensors[key]
        if without_leading_ones(tensor.shape) != without_leading_ones(shape):
            raise StartupError(
                f"tensor {key} in {self.model} has shape {list(tensor.shape)}, but the metadata implies {list(shape)}"
            )
        self.unused.discard(key)
        return tensor

    def _interleaved_head_size(self, key: str) -> int | None:
        is_interleaved = self.family.interleaves_heads and key.split(".")[-2] in ("attn_q", "attn_k")
        return self.config["head_dim"] if is_interleaved else None


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops them."""
    return without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape
