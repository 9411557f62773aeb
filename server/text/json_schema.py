"""Read and measure a JSON schema."""

import copy
import json
import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from redpoll.server.text.tools import Json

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
        self.by_id = {str(each["$id"]): each for each in parts if "$id" in each} | {"": root}
        self.by_anchor = {str(each["$anchor"]): each for each in parts if "$anchor" in each}

    def resolve(self, reference: Any) -> Any:
        """None if it is not there."""
        if not isinstance(reference, str):
            return None
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self.by_anchor.get(fragment)
        target: Any = self.by_id.get(base)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def longest_forced_run(root: Json) -> float:
    """A bound on the characters in a row that a schema can leave no choice in. Infinite if the schema recurses."""
    references = References(root)
    bounds: dict[int, float] = {}

    def count(schema: Json, key: str) -> int:
        return min(max(schema[key], 0), 1 << 32) if isinstance(schema.get(key), int) else 0

    def each_of(schemas: Any) -> list[float]:
        return list(map(bound, schemas.values() if isinstance(schemas, dict) else as_list(schemas)))

    def bound(schema: Any) -> float:
        if not isinstance(schema, dict):
            return sum(each_of(schema))
        if id(schema) not in bounds:
            bounds[id(schema)] = math.inf  # until it is known
            bounds[id(schema)] = literals(schema) + parts(schema)
        return bounds[id(schema)]

    def literals(schema: Json) -> float:
        choices = as_list(schema.get("enum"))
        keys = list(schema["properties"]) if isinstance(schema.get("properties"), dict) else []
        size: float = max(len(json.dumps(each)) for each in [schema.get("const"), *choices])
        size += len(json.dumps([keys, schema.get("required")])) + count(schema, "minLength") * ("pattern" in schema)
        patterns = [schema.get("pattern", ""), *(schema.get("patternProperties") or ())]
        for pattern in map(str, patterns):
            size += len(pattern) * math.prod(max(float(n), 1) for n in re.findall(r"\{\s*([0-9]+)", pattern))
        return size

    def parts(schema: Json) -> float:
        size = sum(sum(each_of(schema.get(key))) for key in ("properties", "prefixItems", "allOf"))
        size += sum(max(each_of(schema.get(key)), default=0) for key in ("anyOf", "oneOf"))
        size += (2 + bound(schema.get("items")) + bound(schema.get("additionalItems"))) * (
            1 + count(schema, "minItems")
        )
        others = bound(schema.get("additionalProperties")) + sum(each_of(schema.get("patternProperties")))
        required = as_list(schema.get("required"))
        size += others * (1 + len(required) + count(schema, "minProperties"))
        if "$ref" in schema:
            size += math.inf if (target := references.resolve(schema["$ref"])) is None else bound(target)
        return size

    try:
        return bound(root)
    except (RecursionError, TypeError):
        return math.inf


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def needed_characters(schema: Json) -> set[str]:
    """Those of its punctuation, keys and constants."""
    characters: set[str] = set()
    for part in subschemas(schema):
        if part.get("type") == "object" or "properties" in part:
            characters.update("{}", json.dumps(part.get("required") or "", ensure_ascii=False).strip("[]"))
        if part.get("type") == "array":
            characters.update("[]")
        for constant in [part["const"]] if "const" in part else as_list(part.get("enum")):
            characters.update(json.dumps(constant, ensure_ascii=False))
    return characters
