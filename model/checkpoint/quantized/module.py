"""The tensors that stand for one module's weight, checked for shape and dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...errors import StartupError
from ..safetensors_file import TensorFile

Places = Mapping[str, tuple[TensorFile, str]]  # a file and a key in it, by name


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. What is read of it is a view, so only those pages are touched."""

    file: TensorFile
    key: str

    @property
    def shape(self) -> list[int]:
        return self.file.shapes[self.key]

    @property
    def dtype(self) -> str:
        return self.file.dtypes[self.key]

    @property
    def is_scalar(self) -> bool:
        return all(size == 1 for size in self.shape)

    def checked(self, dtypes: Sequence[str], *shape: int) -> "Stored":
        if self.dtype not in dtypes:
            raise StartupError(f"tensor {self.key} is {self.dtype}, but config.json implies {' or '.join(dtypes)}")
        if self.shape != list(shape):
            raise StartupError(f"tensor {self.key} has shape {self.shape}, but config.json implies {list(shape)}")
        return self

    def whole(self) -> Tensor:
        return self.file.read(self.key)

    def rows(self, start: int, end: int) -> Tensor:
        return self.file.read(self.key, slice(start, end))

    def columns(self, start: int, end: int) -> Tensor:
        return self.file.read(self.key, (slice(None), slice(start, end)))


@dataclass(frozen=True)
class Module:
    name: str
    places: Places

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.places

    def __getitem__(self, suffix: str) -> Stored:
        if not self.has(suffix):
            raise StartupError(f"the checkpoint has no tensor {self.name}.{suffix}")
        return Stored(*self.places[f"{self.name}.{suffix}"])
