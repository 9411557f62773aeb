"""A model's config.json and tensors, by name and checked for shape."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from redpoll.model.errors import StartupError
from redpoll.model.files import read_json, weight_files

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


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
    def __init__(self, folder: Path) -> None:
        from safetensors import SafetensorError, safe_open  # not at the top: random weights need only torch

        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")
        if not self.config:
            raise StartupError(f"{folder} has no config.json")
        if self.config.get("quantization_config"):
            raise StartupError("quantized checkpoints are not supported: serve the original weights")
        self.tensors: dict[str, tuple[Path, list[int], str]] = {}
        for path in weight_files(folder):
            if not path.exists():
                raise StartupError(f"{path} is missing: only safetensors weights are loaded")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        tensor = file.get_slice(name)
                        self.tensors[name] = path, tensor.get_shape(), tensor.get_dtype()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is truncated or damaged: {error}") from None

    def has(self, name: str) -> bool:
        return name in self.tensors

    def matrix(self, name: str, width: int, depth: int, transposed: bool = False) -> Weight:
        dtype = self._check(name, [depth, width] if transposed else [width, depth])
        return Weight(width, depth, dtype, lambda: self._read(name).T if transposed else self._read(name))

    def vector(self, name: str, size: int) -> torch.Tensor:
        self._check(name, [size])
        return self._read(name).to(torch.float32, copy=True)

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        if name not in self.tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        _, shape, dtype = self.tensors[name]
        if shape != expected:
            raise StartupError(f"tensor {name} has shape {shape}, but config.json implies {expected}")
        if dtype not in DTYPES:
            raise StartupError(f"tensor {name} is {dtype}; only {', '.join(DTYPES)} are supported")
        return DTYPES[dtype]

    def _read(self, name: str) -> torch.Tensor:
        from safetensors import safe_open

        # Mapped anew each time, so that the file's pages leave memory with the tensor.
        with safe_open(self.tensors[name][0], "pt") as file:
            return file.get_tensor(name)


class RandomCheckpoint(Checkpoint):
    """Has every tensor that is asked of it, the same each time. For benchmarks."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.config, self.device, self.tensors, self.folder = config, device, {}, Path(os.devnull).parent

    def vector(self, name: str, size: int) -> torch.Tensor:
        return torch.full([size], float(name.endswith("weight")))

    def _check(self, name: str, expected: list[int]) -> torch.dtype:
        self.tensors[name] = Path(), expected, "BF16"
        return torch.bfloat16

    def _read(self, name: str) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(self.tensors[name][1], dtype=torch.bfloat16, device=self.device)
        return tensor.uniform_(-0.03, 0.03, generator=generator)
