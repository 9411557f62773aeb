"""One safetensors file."""

from __future__ import annotations

from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

from ..errors import StartupError

if TYPE_CHECKING:
    import torch

# Opening a file parses its whole header, but its pages stay in memory for as long as it is open.
BYTES_BEFORE_CLOSING = 16 * 2**20


class TensorFile:
    """Each tensor's shape and dtype are known at once, without torch. Its values are read on demand."""

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open  # not at the top: random weights need only torch

        self.path = path
        self.handle: Any = None
        self.bytes_read = 0  # since the handle was opened
        self.lock = Lock()  # several threads may read
        try:
            with safe_open(path, "numpy") as file:  # which needs no torch
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                self.shapes = {name: tensor.get_shape() for name, tensor in slices.items()}
                self.dtypes = {name: tensor.get_dtype() for name, tensor in slices.items()}
        except FileNotFoundError:
            raise StartupError(f"{path} is missing: only safetensors weights are loaded") from None
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is truncated or damaged: {error}") from None

    def read(self, name: str, part: slice | tuple[slice, slice] | None = None) -> torch.Tensor:
        """A view of the mapped file, so a `part` costs only its own pages."""
        from safetensors import safe_open

        with self.lock:
            if self.handle is None:
                self.handle = safe_open(self.path, "pt")
            tensor = self.handle.get_tensor(name)
            if part is not None:
                tensor = tensor[part]
            self.bytes_read += tensor.nbytes
            if self.bytes_read > BYTES_BEFORE_CLOSING:
                self.close()
        return tensor

    def close(self) -> None:
        """A tensor that was read keeps its own pages, and the next read opens the file again."""
        self.handle = None
        self.bytes_read = 0
