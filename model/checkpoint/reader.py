"""A model's config.json and tensors, by name and checked for shape."""

import os
import zlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import StartupError
from ..program.weight import Weight
from .adapter import Adapter
from .config import read_config
from .dtypes import FLOATS
from .folder import ADAPTER_CONFIG, Folder, weight_names
from .names import HEAD, current_name
from .pooling import Pooling, read_pooling
from .quantized import mxfp4
from .quantized.module import Stored
from .quantized.settings import read_quantization
from .quantized.stand_in import random_quantized
from .quantized.weights import QuantizedWeights
from .safetensors_file import TensorFile

NO_FOLDER = Path(os.devnull).parent  # it has none of a model's files


class Place(NamedTuple):
    file: TensorFile
    key: str


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.config = read_config(folder)
        self.files = [TensorFile(folder / name) for name in weight_names(folder)]
        self.places = {current_name(key): Place(file, key) for file in self.files for key in file.shapes}
        self.quantized = QuantizedWeights(self.config, self.places)
        self.places |= {name: self.places[packed] for name, packed in self.quantized.packed_names().items()}
        self.adapter = Adapter(folder, {HEAD, *self.places}) if (folder / ADAPTER_CONFIG).exists() else None

    def has(self, name: str) -> bool:
        return name in self.places

    def matrix(self, name: str, width: int, depth: int, transposed: bool = False) -> Weight:
        """It is stored as [width, depth] unless `transposed`."""
        weight = self.quantized.matrix(Stored(*self._place(name)), width, depth, transposed)
        weight = weight or self._plain_matrix(name, width, depth, transposed)
        if self.adapter and self.adapter.changes(name):
            weight = weight.transformed(partial(self.adapter.merge, name))
        return self.quantized.with_input_scales(name, weight)

    def stack(
        self,
        name: str,
        count: int,
        width: int,
        depth: int,
        transposed: bool | None = None,
        order: torch.Tensor | None = None,
    ) -> list[Weight]:
        """Matrices that are stored as one tensor. `order` has the stored place of each output, if that is not its own.

        Unless `transposed` says how plain ones are stored, their shape does, as in transformers.
        """
        if self.adapter and self.adapter.changes(name):
            raise StartupError(f"the adapter changes {name}, which is not supported")
        if self.has(f"{name}_blocks"):
            blocks, exponents = (Stored(*self._place(f"{name}_{suffix}")) for suffix in ("blocks", "scales"))
            return mxfp4.stacked_weights(
                blocks, exponents, count, depth, torch.arange(width) if order is None else order
            )
        stored = Stored(*self._place(name))
        is_transposed = stored.shape != [count, width, depth] if transposed is None else transposed
        dtype = self._check(name, [count, depth, width] if is_transposed else [count, width, depth])

        def read(index: int) -> torch.Tensor:
            [matrix] = stored.rows(index, index + 1)
            matrix = matrix.T if is_transposed else matrix
            return matrix if order is None else matrix[order]

        return [Weight(width, depth, dtype, partial(read, index)) for index in range(count)]

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """A small one, such as a bias. It is read now, in float32."""
        self._check(name, list(shape))
        return self._read(name).to(torch.float32, copy=True)

    def table_and_head(self, name: str, vocab_size: int, width: int, tied: bool) -> tuple[Weight, Weight]:
        """The embeddings and the output head. As in transformers, a head that is stored and differs is not tied."""
        stored = self.places.get(name) or self.places.get(HEAD)
        if tied and stored:  # either one stands in for the other
            self.places.setdefault(name, stored)
            self.places.setdefault(HEAD, stored)
        table = self.matrix(name, vocab_size, width)
        head = self.matrix(HEAD, vocab_size, width)
        is_adapted = self.adapter and (self.adapter.changes(name) or self.adapter.changes(HEAD))
        if not tied or is_adapted:
            return table, head
        if self.places.get(name) == self.places.get(HEAD) or torch.equal(table.read(), head.read()):
            return table, table
        return table, head

    def pooling(self) -> Pooling:
        return read_pooling(self.folder)

    def check_all_used(self) -> None:
        """Called once the model is built. transformers passes over the tensors that a model has no place for."""

    def close(self) -> None:
        """Let go of the files' pages. A later read opens them again."""
        for file in self.files:
            file.close()

    def _plain_matrix(self, name: str, width: int, depth: int, transposed: bool) -> Weight:
        dtype = self._check(name, [depth, width] if transposed else [width, depth])
        return Weight(width, depth, dtype, lambda: self._read(name).T if transposed else self._read(name))

    def _place(self, name: str) -> Place:
        if self.adapter and name in self.adapter.replacements:
            return Place(self.adapter.file, self.adapter.replacements[name])
        if name not in self.places:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self.places[name]

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        file, key = self._place(name)
        if file.shapes[key] != expected:
            raise StartupError(f"tensor {key} has shape {file.shapes[key]}, but config.json implies {expected}")
        if file.dtypes[key] not in FLOATS:
            raise StartupError(f"tensor {key} is {file.dtypes[key]}; only {', '.join(FLOATS)} are supported")
        return FLOATS[file.dtypes[key]]

    def _read(self, name: str) -> torch.Tensor:
        file, key = self._place(name)
        return file.read(key)


class RandomCheckpoint(Checkpoint):
    """Has every tensor that is asked of it, the same each time. For benchmarks, and to size a model by its config."""

    def __init__(self, config: dict[str, Any], device: torch.device, folder: Folder = NO_FOLDER) -> None:
        self.folder = folder
        self.config = config
        self.device = device
        self.files = []
        self.places = {}
        self.adapter = None
        self.shapes: dict[str, list[int]] = {}
        self.quantization = read_quantization(config)

    def matrix(self, name: str, width: int, depth: int, transposed: bool = False) -> Weight:
        weight = random_quantized(self.quantization, name, width, depth) if self.quantization else None
        return weight or self._plain_matrix(name, width, depth, transposed)

    def stack(
        self,
        name: str,
        count: int,
        width: int,
        depth: int,
        transposed: bool | None = None,
        order: torch.Tensor | None = None,
    ) -> list[Weight]:
        return [self.matrix(f"{name}.{index}", width, depth) for index in range(count)]

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return torch.ones(shape) if name.endswith(("weight", "scale", "scalar")) else torch.zeros(shape)

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        self.shapes[name] = expected
        return torch.bfloat16

    def _read(self, name: str) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(self.shapes[name], dtype=torch.bfloat16, device=self.device)
        return tensor.uniform_(-0.03, 0.03, generator=generator)
