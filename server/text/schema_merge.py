"""One schema for several that must all hold. It keeps only the keywords that a grammar can use."""

from typing import Any

from .json_schema import ADMITTING, TYPES, InvalidSchema, types_of
from .tools import Json

SCHEMA, NUMBER = (dict, bool), (int, float)
LOWER_BOUNDS = {"minLength", "minItems", "minProperties", "minimum", "exclusiveMinimum"}
UPPER_BOUNDS = {"maxLength", "maxItems", "maxProperties", "maximum", "exclusiveMaximum"}
LARGEST_COUNT = 2**31 - 1
KINDS: dict[str, Any] = {
    **dict.fromkeys(ADMITTING, object),
    **dict.fromkeys(LOWER_BOUNDS | UPPER_BOUNDS | {"multipleOf"}, NUMBER),
    **dict.fromkeys(["pattern", "format"], str),
    **dict.fromkeys(["type", "enum", "required", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], SCHEMA),
}


def merge(*schemas: Json) -> Json:
    """Their `$ref`, `allOf`, `anyOf` and `oneOf` are left to the caller."""
    merged: Json = {}
    for schema in map(tidied, schemas):
        both = {key: joined(key, merged[key], schema[key]) for key in schema if key in merged}
        if "properties" in merged or "properties" in schema:
            names = merged.get("properties", {}) | schema.get("properties", {})
            both["properties"] = {name: all_of(value_of(merged, name), value_of(schema, name)) for name in names}
        if further := [{key: schema[key]} for key in ("pattern", "format", "multipleOf") if key in both]:
            both["allOf"] = merged.get("allOf", []) + further
        merged |= schema | both
    return merged


def is_contradictory(merged: Json) -> bool:
    return [] in (merged.get("type"), merged.get("enum"))


def value_of(schema: Json, name: str) -> Any:
    unlisted = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, unlisted)


def tidied(schema: Json) -> Json:
    """In one spelling, with `type` and `enum` as lists, and without keywords whose values are malformed."""
    schema = dict(schema)
    if "type" in schema:
        schema["type"] = types_of(schema) or None
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    schema = {key: value for key, value in schema.items() if key in KINDS and isinstance(value, KINDS[key])}
    for key in {"minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"} & schema.keys():
        schema[key] = min(max(int(schema[key]), 0), LARGEST_COUNT)
    if "required" in schema:
        schema["required"] = [key for key in schema["required"] if isinstance(key, str)]
    for kind in schema.get("type", []):
        if kind not in TYPES:
            raise InvalidSchema(f"{str(kind)[:40]!r} is not one of JSON's types")
    return schema


def joined(key: str, first: Any, second: Any) -> Any:
    if key in LOWER_BOUNDS | UPPER_BOUNDS:
        return max(first, second) if key in LOWER_BOUNDS else min(first, second)
    if key == "required":
        return list(dict.fromkeys(first + second))
    if key == "type":
        return [kind for kind in TYPES if admits(first, kind) and admits(second, kind)]
    if key == "enum":
        spelled = set(map(repr, second))
        return [value for value in first if repr(value) in spelled]
    if key == "patternProperties":
        return first | {name: all_of(first[name], each) if name in first else each for name, each in second.items()}
    return all_of(first, second) if key in ("items", "additionalProperties") else first


def admits(types: list[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def all_of(first: Any, second: Any) -> Any:
    if isinstance(first, bool) or isinstance(second, bool):
        return second if first is True or second is False else first
    return {"allOf": [first, second]}
