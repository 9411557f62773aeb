"""Find what a `$ref` points to within one schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urljoin

from ..json_values import Json
from .keywords import subschemas

MAX_INDEX_DIGITS = 8  # no list is longer, and int() raises on thousands of digits


class References:
    def __init__(self, root: Json) -> None:
        self.base_address = str(root.get("$id", ""))
        self.by_address: dict[str, Json] = {}
        self.by_anchor: dict[str, Json] = {}
        parts = list(subschemas(root))
        for part in parts:
            if "$id" in part:
                address = str(part["$id"])
                self.by_address[self._absolute(address)] = part
                self.by_anchor[address.removeprefix("#")] = part  # draft 7 writes an anchor as "$id": "#name"
        self.by_address[self._absolute("")] = root
        self.by_anchor |= {str(part["$anchor"]): part for part in parts if "$anchor" in part}

    def resolve(self, reference: Any) -> Any:
        """A reference is ADDRESS#ANCHOR or ADDRESS#/JSON/POINTER. None if its target is not there."""
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self.by_anchor.get(fragment)
        target = self.by_address.get(self._absolute(address))
        for step in unquote(fragment).split("/")[1:]:
            target = child_of(target, step)
        return target

    def _absolute(self, address: str) -> str:
        try:
            return urljoin(self.base_address, address)
        except ValueError:
            return address


def child_of(value: Any, step: str) -> Any:
    """Follow one step of a JSON pointer, in which a key's / is written ~1, and its ~ is written ~0."""
    if isinstance(value, dict):
        return value.get(step.replace("~1", "/").replace("~0", "~"))
    is_index = step.isdecimal() and len(step) <= MAX_INDEX_DIGITS
    if isinstance(value, list) and is_index and int(step) < len(value):
        return value[int(step)]
    return None
