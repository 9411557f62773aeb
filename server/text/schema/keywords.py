"""JSON Schema's keywords, and how to read them from a schema that may be malformed."""

from collections.abc import Iterator
from typing import Any

from ..json_values import Json, as_dict, as_list

TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
# Keywords that make one schema out of several.
COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
# Keywords by which an object may have keys that its `properties` do not list.
ADMITTING = {"patternProperties", "minProperties", "propertyNames", "dependentSchemas", "dependencies", "if"}
# Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
HOLDING_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
HOLDING_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class InvalidSchema(Exception):
    """The message names the fault."""


def subschemas(schema: Any) -> Iterator[Json]:
    """A schema, or each in a list, and all that are nested in it. References are not followed."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in HOLDING_SCHEMAS:
            yield from subschemas(schema.get(keyword))
        for keyword in HOLDING_NAMED_SCHEMAS:
            for named in as_dict(schema.get(keyword)).values():
                yield from subschemas(named)


def types_of(schema: Json) -> list[Any]:
    """`type` may be one name or a list. The names are not checked."""
    declared = schema.get("type")
    return [declared] if isinstance(declared, str) else as_list(declared)


def takes_no_keys(schema: Json) -> bool:
    """Whether a tool's parameters name no argument, and give no sign of taking others."""
    if schema.get("additionalProperties") == {}:  # the empty schema allows any value
        return False
    signs = {"properties", "required", "additionalProperties", "unevaluatedProperties", "const", "enum"}
    return not any(schema.get(keyword) for keyword in signs | ADMITTING | COMBINING)
