"""A file's keys and values. Each value is checked for its kind and range as it is asked for."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import StartupError

LENGTH = struct.Struct("<Q")  # it comes before each string
MAX_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file has it. Most readers of a header have no use for the vocabulary."""

    count: int
    packed: bytes = field(repr=False)

    def decode(self) -> list[str]:
        packed, unpack, end = self.packed, LENGTH.unpack_from, 0
        strings = []
        for _ in range(self.count):
            start = end + 8
            end = start + unpack(packed, end)[0]
            strings.append(packed[start:end].decode())
        return strings


@dataclass(frozen=True)
class Metadata:
    """A key with no default is required."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""  # of every key that is asked for
    asked: set[str] = field(default_factory=set)

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.path, self.values, f"{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def names(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.values if key.startswith(self.prefix)]

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise StartupError(f"{self.path} lacks {self.prefix}{key}")
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 0, most: int) -> int:
        value = self.get(key, default)
        if isinstance(value, np.ndarray) and value.size:  # one for each layer
            if (value != value[0]).any():
                raise self.unsupported(key)
            value = value[0].item()
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.invalid(key, "a finite number that is not negative")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self._of_type(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._of_type(key, default, str, "a string")

    def strings(self, key: str) -> list[str]:
        try:
            return self._of_type(key, None, Strings, "an array of strings").decode()
        except UnicodeDecodeError:
            raise self.invalid(key, "UTF-8") from None

    def array(self, key: str, length: int | None = None) -> np.ndarray:
        array = self._of_type(key, None, np.ndarray, "an array of numbers")
        if length not in (None, len(array)) or not np.isfinite(array).all():
            raise self.invalid(key, f"{length or len(array)} finite numbers")
        return array

    def invalid(self, key: str, expected: str) -> StartupError:
        return StartupError(f"{self.path} is damaged: {shown(self.prefix + key)} is not {expected}")

    def unsupported(self, key: str, hint: str = "") -> StartupError:
        value = self.values.get(self.prefix + key)
        setting = shown(self.prefix + key)
        if isinstance(value, str | int | float):
            setting += f" = {shown(str(value))}"
        return StartupError(f"{setting} in {self.path} is not supported{hint}")

    def _of_type(self, key: str, default: Any, kind: type, expected: str) -> Any:
        value = self.get(key, default)
        if not isinstance(value, kind):
            raise self.invalid(key, expected)
        return value


def shown(text: str) -> str:
    """A file's own text, made fit for one line of an error."""
    return ascii(text[:MAX_SHOWN_CHARACTERS])[1:-1]
