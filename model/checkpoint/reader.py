"""A model's config.json and tensors, by name and checked for shape."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import StartupError
from .adapter import Adapter
from .config import read_config
from .folder import ADAPTER_CONFIG, Folder, weight_names
from .safetensors_file import TensorFile

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
HEAD = "lm_head.weight"
NO_FOLDER = Path(os.devnull).parent  # it has none of a model's files


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that stays on disk until a back end reads it into its own layout."""

    width: int
    depth: int
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # [width, depth]

    @staticmethod
    def stack(*parts: Weight) -> Weight:
        width = sum(part.width for part in parts)
        return Weight(width, parts[0].depth, parts[0].dtype, lambda: torch.cat([part.read() for part in parts]))

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.read()
        if dtype == torch.float16 != tensor.dtype and max(map(abs, tensor.aminmax())) > torch.finfo(dtype).max:
            raise StartupError("a weight is too large for float16: use --dtype float32")
        return tensor.to(dtype)


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.config = folder, read_config(folder)
        self.files = [TensorFile(folder / name) for name in weight_names(folder)]
        # Each tensor's file, and its key there.
        self.tensors = {key: (file, key) for file in self.files for key in file.shapes}
        self.adapter = Adapter(folder, {HEAD, *self.tensors}) if (folder / ADAPTER_CONFIG).exists() else None

    def has(self, name: str) -> bool:
        return name in self.tensors

    def matrix(self, name: str, width: int, depth: int, transposed: bool = False) -> Weight:
        dtype = self._check(name, [depth, width] if transposed else [width, depth])

        def read() -> torch.Tensor:
            weight = self._read(name).T if transposed else self._read(name)
            return self.adapter.merge(name, weight) if self.adapter else weight

        return Weight(width, depth, dtype, read)

    def vector(self, name: str, size: int) -> torch.Tensor:
        self._check(name, [size])
        return self._read(name).to(torch.float32, copy=True)

    def table_and_head(self, name: str, width: int, depth: int, tied: bool) -> tuple[Weight, Weight]:
        """The embeddings and the output head. As in transformers, a head that is stored and differs is not tied."""
        if tied and (stored := self.tensors.get(name) or self.tensors.get(HEAD)):
            self.tensors = {name: stored, HEAD: stored} | self.tensors
        table, head = self.matrix(name, width, depth), self.matrix(HEAD, width, depth)
        if not tied or (self.adapter and (self.adapter.changes(name) or self.adapter.changes(HEAD))):
            return table, head
        is_same = self.tensors.get(name) == self.tensors.get(HEAD) or torch.equal(table.read(), head.read())
        return table, table if is_same else head

    def close(self) -> None:
        """Let go of the files' pages. A later read opens them again."""
        for file in self.files:
            file.close()

    def _place(self, name: str) -> tuple[TensorFile, str]:
        if self.adapter and name in self.adapter.replacements:
            return self.adapter.file, self.adapter.replacements[name]
        if name not in self.tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self.tensors[name]

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        file, key = self._place(name)
        shape, dtype = file.shapes[key], file.dtypes[key]
        if shape != expected:
            raise StartupError(f"tensor {key} has shape {shape}, but config.json implies {expected}")
        if dtype not in DTYPES:
            raise StartupError(f"tensor {key} is {dtype}; only {', '.join(DTYPES)} are supported")
        return DTYPES[dtype]

    def _read(self, name: str) -> torch.Tensor:
        file, key = self._place(name)
        return file.read(key)


class RandomCheckpoint(Checkpoint):
    """Has every tensor that is asked of it, the same each time. For benchmarks, and to size a model by its config."""

    def __init__(self, config: dict[str, Any], device: torch.device, folder: Folder = NO_FOLDER) -> None:
        self.folder, self.config, self.device = folder, config, device
        self.files, self.tensors, self.adapter = [], {}, None
        self.shapes: dict[str, list[int]] = {}

    def vector(self, name: str, size: int) -> torch.Tensor:
        return torch.full([size], float(name.endswith("weight")))

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        self.shapes[name] = expected
        return torch.bfloat16

    def _read(self, name: str) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(self.shapes[name], dtype=torch.bfloat16, device=self.device)
        return tensor.uniform_(-0.03, 0.03, generator=generator)
