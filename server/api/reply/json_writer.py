"""Write JSON in pieces, so that a large reply is neither built whole nor holds up the event loop."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic_core import to_json

Item = TypeVar("Item")

ITEMS_AT_ONCE = 16
PLACEHOLDER = secrets.token_hex(16)  # random, so that no text of a client's or a model's can be mistaken for it


class LazyList:
    """Stands for `[convert(item) for item in source]` in a reply. Items are converted only as they are written."""

    def __init__(self, source: Sequence[Item], convert: Callable[[Item], object]) -> None:
        self.source: Sequence[Any] = source
        self.convert: Callable[[Any], object] = convert

    def batch_at(self, start: int) -> list[object]:
        return list(map(self.convert, self.source[start : start + ITEMS_AT_ONCE]))

    def pieces(self) -> Iterator[bytes]:
        """The list as JSON. It must not be empty."""
        for start in range(0, len(self.source), ITEMS_AT_ONCE):
            yield b"[" if start == 0 else b","
            yield from json_pieces(self.batch_at(start), strip_brackets=True)
        yield b"]"


def json_pieces(value: object, strip_brackets: bool = False) -> Iterator[bytes]:
    """A value as JSON, in pieces to be joined.

    All but its long LazyLists is written before this returns, so the caller may then change the value.
    """
    postponed: list[LazyList] = []

    def write_or_postpone(lazy: LazyList) -> object:
        if len(lazy.source) <= ITEMS_AT_ONCE:
            return lazy.batch_at(0)
        postponed.append(lazy)
        return PLACEHOLDER

    data = to_json(value, fallback=write_or_postpone)
    if strip_brackets:
        data = data[1:-1]
    if not postponed:
        return iter([data])
    return fill_placeholders(data, postponed)


def fill_placeholders(data: bytes, lists: list[LazyList]) -> Iterator[bytes]:
    before_first, *after_each = data.split(to_json(PLACEHOLDER))
    yield before_first
    for lazy, after in zip(lists, after_each, strict=True):
        yield from lazy.pieces()
        yield after
