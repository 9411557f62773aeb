"""Prepare a JSON schema for generation."""

import copy
from collections.abc import Iterator
from typing import Any

from redpoll.server.text.tools import Json

COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}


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
