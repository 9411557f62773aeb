"""Write JSON in pieces, so that a large reply is neither built whole nor holds up the event loop."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from pydantic_core import to_json

Item = TypeVar("Item")
ITEMS_AT_ONCE = 16
PLACEHOLDER = secrets.token_hex(16)  # no text of a client's or a model's can be mistaken for it


class LazyList:
    """Stands for a list whose items are made only as they are written."""

    def __init__(self, source: Sequence[Item], write: Callable[[Item], object]) -> None:
        self.source: Sequence[Any] = source
        self.write: Callable[[Any], object] = write

    def items(self, start: int) -> list[object]:
        return list(map(self.write, self.source[start : start + ITEMS_AT_ONCE]))

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, len(self.source), ITEMS_AT_ONCE):
            yield b"," if start else b"["
            yield from json_pieces(self.items(start), kept=slice(1, -1))
        yield b"]"


def json_pieces(value: object, kept: slice = slice(None)) -> Iterator[bytes]:
    """All but the long lazy lists is written at once, so `value` may change before the pieces are read."""
    postponed: list[LazyList] = []

    def stand_in(lazy: LazyList) -> object:
        if len(lazy.source) <= ITEMS_AT_ONCE:
            return lazy.items(0)
        postponed.append(lazy)
        return PLACEHOLDER

    data = to_json(value, fallback=stand_in)[kept]
    if not postponed:
        return iter([data])
    first, *rest = data.split(to_json(PLACEHOLDER))
    return chain([first], *(chain(lazy.pieces(), [after]) for lazy, after in zip(postponed, rest, strict=True)))
