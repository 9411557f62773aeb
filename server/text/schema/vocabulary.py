"""Find the characters that a schema needs and that a model has no way to write."""

import json
from collections.abc import Callable
from typing import Any

from ..json_values import as_dict, as_list
from .keywords import types_of


def missing_characters(schema: Any, lacks: Callable[[str], bool]) -> set[str]:
    """Those of the schema's brackets, required keys and constants for which `lacks` is true."""
    if not isinstance(schema, dict):
        return set()

    def missing_from(value: Any) -> set[str]:
        return set(filter(lacks, set(json.dumps(value, ensure_ascii=False))))

    def missing_from_brackets(type_name: Any) -> set[str]:
        if type_name == "object":
            return missing_from({})
        if type_name == "array":
            return missing_from([])
        return set()

    types = types_of(schema)
    if not types and "properties" in schema:
        types = ["object"]
    missing = best_of([missing_from_brackets(type_name) for type_name in types])

    constants = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
    missing |= best_of([missing_from(constant) for constant in constants])

    for keyword in ("anyOf", "oneOf"):
        missing |= best_of([missing_characters(option, lacks) for option in as_list(schema.get(keyword))])

    properties = as_dict(schema.get("properties"))
    for key in as_list(schema.get("required")):
        if isinstance(key, str):
            missing |= missing_from(key)
            missing |= missing_characters(properties.get(key), lacks)
    return missing


def best_of(alternatives: list[set[str]]) -> set[str]:
    """The model needs to write only one alternative, so the one that misses least counts."""
    return min(alternatives, key=len, default=set())
