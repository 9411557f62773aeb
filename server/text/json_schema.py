"""Read and measure a JSON schema."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from .tools import Json

COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
# Keywords by which an object may have keys that its `properties` do not list.
ADMITTING = {"patternProperties", "minProperties", "propertyNames", "dependentSchemas", "dependencies", "if"}
# Fixed whitespace cannot loop, and makes the text between values forced, so that it needs no steps.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class InvalidSchema(Exception):
    """The message names the fault."""


def subschemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            yield from subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(schema.get(key), dict):
                yield from subschemas(list(schema[key].values()))


def narrowed(schema: Json) -> Json:
    """Forbid keys that an object's schema does not list. They are valid, but a model that invents them rambles.

    A schema that combines parts is left alone, because there one part may need keys that another lacks.
    """
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    for part in parts:
        combines = len((COMBINING | {"properties", "required"}) & part.keys()) > 1 and COMBINING & part.keys()
        if combines or "allOf" in part or ("oneOf" in part and "discriminator" not in part):
            return schema
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and "minProperties" not in part:
            part.setdefault("type", "object")
            if listed and all(isinstance(key, str) and key in listed for key in required):
                part.setdefault("additionalProperties", False)
    return schema


def measure(value: Any) -> tuple[int, int]:
    """How deep a JSON value nests, and how many objects it holds."""
    level, depth, count = [value], 0, 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth, count = depth + 1, count + sum(isinstance(each, dict) for each in level)
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth, count


def takes_no_keys(schema: Json) -> bool:
    """Whether a tool's parameters name no argument, and give no sign of taking others."""
    signs = {"properties", "required", "additionalProperties", "unevaluatedProperties", "const", "enum"}
    is_open = any(schema.get(key) for key in signs | ADMITTING | COMBINING)
    return not is_open and schema.get("additionalProperties") != {}


class References:
    """Finds what a $ref points to within one schema. Nothing is ever fetched."""

    def __init__(self, root: Json) -> None:
        parts = list(subschemas(root))
        self.base = str(root.get("$id", ""))
        named = [each for each in parts if "$id" in each]
        self.by_id = {self._absolute(str(each["$id"])): each for each in named} | {self._absolute(""): root}
        self.by_anchor = {str(each["$id"]).removeprefix("#"): each for each in named}  # as draft 7 writes them
        self.by_anchor |= {str(each["$anchor"]): each for each in parts if "$anchor" in each}

    def _absolute(self, address: str) -> str:
        with suppress(ValueError):
            return urljoin(self.base, address)
        return address

    def resolve(self, reference: Any) -> Any:
        """None if it is not there."""
        if not isinstance(reference, str):
            return None
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self.by_anchor.get(fragment)
        target: Any = self.by_id.get(self._absolute(base))
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def types_of(schema: Json) -> list[Any]:
    return [schema["type"]] if isinstance(schema.get("type"), str) else as_list(schema.get("type"))


def missing_characters(schema: Any, lacks: Callable[[str], bool]) -> set[str]:
    """Those of its punctuation, keys and constants that a vocabulary lacks. Of alternatives, the best counts."""
    if not isinstance(schema, dict):
        return set()

    def missing(text: str) -> set[str]:
        return set(filter(lacks, set(text)))

    def spelled(value: Any) -> set[str]:
        return missing(json.dumps(value, ensure_ascii=False))

    kinds = types_of(schema) or ["object"] * ("properties" in schema)
    required = [key for key in as_list(schema.get("required")) if isinstance(key, str)]
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    alternatives = [
        [missing("{}" if kind == "object" else "[]" if kind == "array" else "") for kind in kinds],
        list(map(spelled, [schema["const"]] if "const" in schema else as_list(schema.get("enum")))),
        *([missing_characters(each, lacks) for each in as_list(schema.get(key))] for key in ("anyOf", "oneOf")),
        *([spelled(key) | missing_characters(properties.get(key), lacks)] for key in required),
    ]
    return set().union(*(min(each, key=len) for each in alternatives if each))
