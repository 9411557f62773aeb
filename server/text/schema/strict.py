"""The grammar rule for a strict schema, which llguidance compiles whole."""

import copy

from ..json_values import Json
from .keywords import COMBINING, subschemas
from .lark import json_rule


def strict_rule(schema: Json) -> str:
    return json_rule(without_unlisted_keys(schema))


def without_unlisted_keys(schema: Json) -> Json:
    """Forbid keys that an object's schema does not list. They are valid, but a model that invents them rambles.

    A schema that combines parts is left alone, because there one part may need keys that another lacks.
    """
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    if not any(map(combines_parts, parts)):
        for part in parts:
            close_object(part)
    return schema


def combines_parts(schema: Json) -> bool:
    """Whether several schemas bear on one value here. A lone `anyOf` or `$ref` leaves just one in charge."""
    if "allOf" in schema:
        return True
    if "oneOf" in schema and "discriminator" not in schema:
        return True
    num_combining = len(COMBINING & schema.keys())
    has_own_keys = "properties" in schema or "required" in schema
    return num_combining > 1 or (num_combining == 1 and has_own_keys)


def close_object(schema: Json) -> None:
    """Make a schema with `properties` an object of only those keys, unless it may need others."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or "minProperties" in schema:
        return
    schema.setdefault("type", "object")
    lists_every_required_key = all(isinstance(key, str) and key in properties for key in required)
    if properties and lists_every_required_key:
        schema.setdefault("additionalProperties", False)
