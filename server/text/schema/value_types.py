"""The types that each of a tool's arguments may have. Where strings have no quotes, these say what a text means.

The rule is that a text which spells one of a key's other types has that type, and any other is a string.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..json_values import Json
from ..syntax.notation import Constants
from .loose import schema_of_listed_key, schema_of_other_keys
from .merge import allows_type
from .parts import PartCollector, types_in

INTEGER = "-?(0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
BRACKETS = {"array": "[", "object": "{"}
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass
class ValueTypes:
    names: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)  # that an enum lists, and so are strings whatever they spell

    def scalar_regex(self, constants: Constants) -> str:
        """For the texts that are numbers, booleans or null. It is empty if there are none."""
        regexes = {"null": constants.null, "boolean": f"{constants.true}|{constants.false}"}
        regexes |= {"integer": INTEGER, "number": NUMBER}
        return "|".join(regex for name, regex in regexes.items() if name in self.names)

    def is_scalar(self, text: str, constants: Constants) -> bool:
        return bool(text) and text not in self.strings and bool(re.fullmatch(self.scalar_regex(constants), text))


class KeyTypes:
    def __init__(self, root: Json) -> None:
        self.collector = PartCollector(root)
        self.objects = list(self.collector.alternatives(root))  # that the arguments as a whole may be
        self.listed: defaultdict[str, ValueTypes] = defaultdict(ValueTypes)
        self.unlisted = ValueTypes()
        self._options: dict[int, list[Json]] = {}
        for schema in self.objects:
            for key in [*schema.get("properties", {}), *schema.get("required", [])]:
                self._add(self.listed[key], schema_of_listed_key(schema, key))
            for value in [*schema.get("patternProperties", {}).values(), schema_of_other_keys(schema)]:
                if value is not False:
                    self._add(self.unlisted, value)

    def of(self, key: str | None) -> ValueTypes:
        return self.unlisted if key is None else self.listed.get(key, self.unlisted)

    def options(self, schema: Any) -> list[Json]:
        """A value's alternatives, each of one type."""
        if id(schema) not in self._options:
            found = [each for merged in self.collector.alternatives(schema) for each in split_by_type(merged)]
            self._options[id(schema)] = found or [{"type": ["string"]}]
        return self._options[id(schema)]

    def _add(self, types: ValueTypes, schema: Any) -> None:
        for option in self.options(schema):
            types.names.update(option["type"])
            types.strings.update(value for value in option.get("enum", []) if isinstance(value, str))


def split_by_type(schema: Json) -> Iterator[Json]:
    names = types_in(schema)
    if not schema.get("enum"):
        yield from (schema | {"type": [name]} for name in names)
        return
    by_type = defaultdict(list)
    for value in schema["enum"]:
        by_type[TYPE_NAMES.get(type(value), "null")].append(value)
    for name, values in by_type.items():
        if allows_type(names, name):
            yield {"type": [name], "enum": values}
