"""One safetensors file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError

if TYPE_CHECKING:
    import torch

# Opening a file parses its whole header, but its pages stay in memory for as long as it is open.
BYTES_BEFORE_CLOSING = 16 << 20


class TensorFile:
    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open  # not at the top: random weights need only torch

        self.path = path
        self.handle: Any = None
        self.bytes_read = 0
        try:
            with safe_open(path, "numpy") as file:  # which needs no torch
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                self.shapes = {name: each.get_shape() for name, each in slices.items()}
                self.dtypes = {name: each.get_dtype() for name, each in slices.items()}
        except FileNotFoundError:
            raise StartupError(f"{path} is missing: only safetensors weights are loaded") from None
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is truncated or damaged: {error}") from None

    def read(self, name: str) -> torch.Tensor:
        from safetensors import safe_open

        self.handle = self.handle or safe_open(self.path, "pt")
        tensor = self.handle.get_tensor(name)
        self.bytes_read += tensor.nbytes
        if self.bytes_read > BYTES_BEFORE_CLOSING:
            self.close()
        return tensor

    def close(self) -> None:
        """A tensor that was read keeps its own pages, and the next read opens the file again."""
        self.handle, self.bytes_read = None, 0
