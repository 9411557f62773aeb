"""One file's header: its metadata, and where its tensors lie. No count, length or offset in it is trusted."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...arithmetic import round_up
from ...errors import StartupError
from .metadata import LENGTH, Metadata, Strings, shown
from .tensor_types import OTHER_TYPES, TENSOR_TYPES, TensorType

MAGIC = b"GGUF"
VERSIONS = (2, 3)  # they differ only in that 3 may be big-endian
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
# Each is many times what any model needs. They make a wrong count fail at once, however large the file.
MAX_HEADER_BYTES = 2**28
MAX_ENTRIES = 2**17  # keys, or tensors
MAX_STRINGS = 2**22  # in an array

# The types of a value, by their numbers. Those of fixed size have struct's codes.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # in the file
    type: TensorType
    shape: tuple[int, ...]  # outermost first, as in torch

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_weights * self.type.block_bytes

    @property
    def end(self) -> int:
        return self.offset + self.num_rows * self.row_bytes

    def rows(self, start: int, end: int) -> "StoredTensor":
        """As a matrix of their own."""
        return self._replace(offset=self.offset + start * self.row_bytes, shape=(end - start, self.shape[-1]))

    def read_rows(self, start: int, end: int) -> np.ndarray:
        """uint8 [row, byte]. The file is opened for each read, so threads share nothing and no page stays mapped."""
        rows = np.empty((end - start, self.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.row_bytes)
                num_read = file.readinto(rows.data)
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None
        if num_read != rows.nbytes:
            raise StartupError(f"{self.path} was truncated while it was being read")
        return rows


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def is_gguf(path: Path) -> bool:
    if not path.is_file():  # opening a pipe would wait
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def leading_architecture(start: bytes) -> str | None:
    """From a file's first bytes alone. Every known writer puts that key first, though the format does not say so."""
    parser = Parser(Path(), start)
    try:
        parser.take(struct.calcsize("<IQQ"))  # the version and the counts
        key, value = parser.string(), parser.value()
    except StartupError:
        return None
    return value if key == "general.architecture" and isinstance(value, str) else None


def read_header(path: Path) -> Header:
    if not is_gguf(path):
        raise StartupError(f"{path} is not a GGUF file" if path.exists() else f"{path} is missing")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return Parser(path, content).header()


class Parser:
    def __init__(self, path: Path, content: mmap.mmap | bytes) -> None:
        self.path = path
        self.content = content
        self.position = len(MAGIC)
        self.limit = min(len(content), MAX_HEADER_BYTES)

    def header(self) -> Header:
        version = self.scalar("I")
        if version not in VERSIONS:
            kind = "big-endian" if version and not version & 0xFFFF else f"version {version} of"
            raise StartupError(f"{self.path} is {kind} GGUF, which is not supported")
        num_tensors = self.count(MAX_ENTRIES, "tensors")
        num_keys = self.count(MAX_ENTRIES, "keys")
        values = {self.string(): self.value() for _ in range(num_keys)}
        tensors = dict(self.tensor() for _ in range(num_tensors))
        if len(values) < num_keys or len(tensors) < num_tensors:
            raise self.damaged("two keys or tensors have one name")
        metadata = Metadata(self.path, values)
        alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT, least=1, most=MAX_HEADER_BYTES)
        return Header(metadata, self.placed(tensors, alignment))

    def placed(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """With offsets from the file's start. Tensors lie end to end, which shows up a wrong offset, type or shape."""
        data_start = expected_offset = round_up(self.position, alignment)
        placed = {}
        for name in sorted(tensors, key=lambda name: tensors[name].offset):
            tensor = placed[name] = tensors[name]._replace(offset=data_start + tensors[name].offset)
            if tensor.offset != expected_offset:
                raise self.damaged(f"tensor {shown(name)} does not start where the one before it ends")
            if tensor.end > len(self.content):
                raise self.damaged(f"tensor {shown(name)} runs past its end")
            expected_offset = round_up(tensor.end, alignment)
        return placed

    def tensor(self) -> tuple[str, StoredTensor]:
        name = self.string()
        num_dimensions = self.scalar("I")
        if not 1 <= num_dimensions <= MAX_DIMENSIONS:
            raise self.damaged(f"tensor {shown(name)} has {num_dimensions} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(num_dimensions)]))
        number = self.scalar("I")
        if number not in TENSOR_TYPES:
            type_name = OTHER_TYPES.get(number, number)
            raise StartupError(f"tensor {shown(name)} in {self.path} is of type {type_name}, which is not supported")
        tensor_type = TENSOR_TYPES[number]
        if 0 in shape or shape[-1] % tensor_type.block_weights:
            raise self.damaged(f"tensor {shown(name)} cannot be {tensor_type.name} with shape {list(shape)}")
        return name, StoredTensor(self.path, self.scalar("Q"), tensor_type, shape)

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.scalar(self.code_of(kind))
        kind = self.scalar("I")
        if kind == STRING:
            return self.strings()
        dtype = np.dtype(f"<{self.code_of(kind)}")
        return np.frombuffer(self.take(self.scalar("Q") * dtype.itemsize), dtype)

    def code_of(self, kind: int) -> str:
        if kind not in SCALARS:
            raise self.damaged(f"a value is of the unknown type {kind}")
        return SCALARS[kind]

    def scalar(self, code: str) -> Any:
        [value] = struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))
        # The shortest decimal that gives this float32 is what the model's config said: 0.6, and not 0.60000002.
        return float(str(np.float32(value))) if code == "f" else value

    def string(self) -> str:
        try:
            return self.take(self.scalar("Q")).decode()
        except UnicodeDecodeError:
            raise self.damaged("a string is not UTF-8") from None

    def strings(self) -> Strings:
        count = self.count(MAX_STRINGS, "strings in an array")
        content, unpack, end = self.content, LENGTH.unpack_from, self.position  # this loop is most of the time
        try:
            for _ in range(count):
                end += 8 + unpack(content, end)[0]
        except (struct.error, OverflowError):
            raise self.damaged("its header runs past its end") from None
        return Strings(count, self.take(end - self.position))

    def count(self, most: int, things: str) -> int:
        count = self.scalar("Q")
        if count > most:
            raise self.damaged(f"it claims {count} {things}")
        return count

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > self.limit:
            raise self.damaged("its header runs past its end")
        return self.content[start : self.position]

    def damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self.path} is truncated or damaged: {reason}")
