"""One schema for several that must all hold. It keeps only the keywords that a grammar can use."""

from typing import Any

from redpoll.server.text.json_schema import ADMITTING, TYPES, InvalidSchema
from redpoll.server.text.tools import Json

SCHEMA, NUMBER = (dict, bool), (int, float)
LOWER_BOUNDS = {"minLength", "minItems", "minProperties", "minimum", "exclusiveMinimum"}
UPPER_BOUNDS = {"maxLength", "maxItems", "maxProperties", "maximum", "exclusiveMaximum"}
LARGEST_COUNT = 2**31 - 1
KINDS: dict[str, Any] = {
    **dict.fromkeys(ADMITTING | {"const"}, object),
    **dict.fromkeys(LOWER_BOUNDS | UPPER_BOUNDS | {"multipleOf"}, NUMBER),
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    **dict.fromkeys(["type", "enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["items", "additionalProperties"], SCHEMA),
}


def merge(*schemas: Json) -> Json:
    """Where two cannot be joined, as two patterns cannot, the first is kept."""
    merged: Json = {}
    for schema in map(tidied, schemas):
        merged |= {key: joined(key, merged[key], value) if key in merged else value for key, value in schema.items()}
    return merged


def tidied(schema: Json) -> Json:
    """In the latest draft's spelling, with `type` as a list, and without keywords whose values are malformed."""
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    if "unevaluatedProperties" in schema:
        schema.setdefault("additionalProperties", schema["unevaluatedProperties"])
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
        both = [kind for kind in TYPES if all(admits(each, kind) for each in (first, second))]
        return both or first
    if key == "enum":
        spelled = set(map(repr, second))
        return [value for value in first if repr(value) in spelled] or first
    if key in ("properties", "patternProperties"):
        return first | {name: all_of(first[name], each) if name in first else each for name, each in second.items()}
    return all_of(first, second) if key in ("items", "additionalProperties") else first


def admits(types: list[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def all_of(first: Any, second: Any) -> Any:
    return False if first is False or second is False else {"allOf": [first, second]}
