"""One schema for several that must all hold. It keeps only the keywords that a grammar can use."""

from typing import Any

from ..json_values import Json
from .keywords import ADMITTING, TYPES, InvalidSchema, types_of

LOWER_BOUNDS = {"minLength", "minItems", "minProperties", "minimum", "exclusiveMinimum"}
UPPER_BOUNDS = {"maxLength", "maxItems", "maxProperties", "maximum", "exclusiveMaximum"}
COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
MAX_COUNT = 2**31 - 1
# No single value of these says what two do, so the later ones go into an `allOf`.
UNMERGEABLE = ("pattern", "format", "multipleOf")
# The keywords that are kept, each with the Python types that its value may have. A later line overrides an earlier.
VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(ADMITTING, object),
    **dict.fromkeys(LOWER_BOUNDS | UPPER_BOUNDS | {"multipleOf"}, (int, float)),
    **dict.fromkeys(["pattern", "format"], str),
    **dict.fromkeys(["type", "enum", "required", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], (dict, bool)),
}


def merge(*schemas: Json) -> Json:
    """Their `$ref`, `allOf`, `anyOf` and `oneOf` are left to the caller."""
    merged: Json = {}
    for schema in map(normalized, schemas):
        changes = schema | merge_shared_keywords(merged, schema)
        merged.update(changes)
    return merged


def is_contradictory(merged: Json) -> bool:
    """Whether the merged schemas had no type or no constant in common."""
    return merged.get("type") == [] or merged.get("enum") == []


def normalized(schema: Json) -> Json:
    """In one spelling, and without keywords whose values are malformed."""
    schema = {
        keyword: value
        for keyword, value in respelled(schema).items()
        if keyword in VALUE_TYPES and isinstance(value, VALUE_TYPES[keyword])
    }
    for keyword in COUNTS & schema.keys():
        schema[keyword] = min(max(int(schema[keyword]), 0), MAX_COUNT)
    if "required" in schema:
        schema["required"] = [key for key in schema["required"] if isinstance(key, str)]
    for type_name in schema.get("type", []):
        if type_name not in TYPES:
            raise InvalidSchema(f"{str(type_name)[:40]!r} is not one of JSON's types")
    return schema


def respelled(schema: Json) -> Json:
    """With `type` as a list, `const` as an `enum`, and draft 7's list of `items` as `prefixItems`."""
    schema = dict(schema)
    if "type" in schema:
        schema["type"] = types_of(schema) or None  # an empty list would read as a contradiction
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    return schema


def merge_shared_keywords(first: Json, second: Json) -> Json:
    """The keywords on which both schemas have a say."""
    shared = [keyword for keyword in second if keyword in first]
    merged = {keyword: merge_keyword(keyword, first[keyword], second[keyword]) for keyword in shared}
    if "properties" in first or "properties" in second:
        keys = first.get("properties", {}) | second.get("properties", {})
        merged["properties"] = {key: both(schema_of_key(first, key), schema_of_key(second, key)) for key in keys}
    left_over = [{keyword: second[keyword]} for keyword in UNMERGEABLE if keyword in shared]
    if left_over:
        merged["allOf"] = first.get("allOf", []) + left_over
    return merged


def merge_keyword(keyword: str, first: Any, second: Any) -> Any:
    if keyword in LOWER_BOUNDS:
        return max(first, second)
    if keyword in UPPER_BOUNDS:
        return min(first, second)
    if keyword == "required":
        return list(dict.fromkeys(first + second))
    if keyword == "type":
        return [name for name in TYPES if allows_type(first, name) and allows_type(second, name)]
    if keyword == "enum":
        in_second = set(map(repr, second))  # a value may be unhashable, and 1 must not equal True
        return [value for value in first if repr(value) in in_second]
    if keyword == "patternProperties":
        patterns = dict(first)
        for pattern, schema in second.items():
            patterns[pattern] = both(first[pattern], schema) if pattern in first else schema
        return patterns
    if keyword in ("items", "additionalProperties"):
        return both(first, second)
    return first


def schema_of_key(schema: Json, key: str) -> Any:
    """What an object's schema demands of one key's value."""
    properties = schema.get("properties", {})
    if key in properties:
        return properties[key]
    if "patternProperties" in schema:  # a pattern may match the key, and then `additionalProperties` does not apply
        return True
    return schema.get("additionalProperties", True)


def allows_type(types: list[str], name: str) -> bool:
    return name in types or (name == "integer" and "number" in types)


def both(first: Any, second: Any) -> Any:
    """A schema for what two allow. As a schema, true allows anything and false nothing."""
    if first is False or second is False:
        return False
    if first is True:
        return second
    if second is True:
        return first
    return {"allOf": [first, second]}
