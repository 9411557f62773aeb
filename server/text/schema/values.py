"""The rules that a loose schema leaves to llguidance: those for values in which no order of keys matters."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from ..json_values import Json
from .detail import Detail
from .keywords import TYPES, subschemas, types_of
from .lark import Punctuation, Rules, json_rule, key_literal

MAX_TRIAL_COMPILES = 500  # for a whole grammar. Any further values are enforced by their type alone
NUMBER_KEYWORDS = ["multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minimum", "maximum"]
# The keywords of a single value, in the order in which they are given up.
VALUE_KEYWORDS = ["allOf", "pattern", "format", *NUMBER_KEYWORDS, "minLength", "maxLength", "enum"]
# A JSON string with no \u or \/ escape, by which a listed key could pass for another one.
PLAIN_STRING = r"""/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/"""
# llguidance has no lookaheads or lookbehinds. A pattern without them only allows more.
LOOKAROUND = re.compile(
    r"""
    \( \? <? [=!]                       # (?=  (?!  (?<=  or  (?<!
    (?: \\.                             # an escape,
      | \[ (?: \\. | [^\]\\] )*+ \]     # a class of characters,
      | \( (?: \\. | [^()\\] )*+ \)     # a group with no group inside it,
      | [^()\\\[]                       # or any other character
    )*+
    \)
    """,
    re.VERBOSE,
)
LOOKAROUND_SEARCH_LENGTH = 1000  # the search may take the square of a pattern's length


class ValueRules:
    """Each method adds a rule to `rules` and returns its name. `compiles` says whether llguidance takes a body."""

    comma = '", "'
    colon = '": "'
    braces = Punctuation('"{"', comma, '"}"')

    def __init__(self, rules: Rules, detail: Detail, compiles: Callable[[str], bool]) -> None:
        self.rules = rules
        self.detail = detail
        self.compiles = compiles
        self.names_by_schema: dict[str, str] = {}  # equal schemas share a rule
        self.num_trial_compiles = 0
        self.at_other_details: dict[Detail, ValueRules] = {}

    def at(self, detail: Detail) -> ValueRules:
        """For the same grammar."""
        if detail == self.detail:
            return self
        return self.at_other_details.setdefault(detail, ValueRules(self.rules, detail, self.compiles))

    def single_value(self, schema: Json) -> str:
        spelled = json.dumps(value_keywords_of(schema))
        if spelled not in self.names_by_schema:
            self.names_by_schema[spelled] = name = self.rules.new_name()  # first, as its body may refer to it
            self.rules[name] = self._value(self.enforceable(schema))
        return self.names_by_schema[spelled]

    def key(self, key: str) -> str:
        return key_literal(key)

    def key_matching(self, schema: Json) -> str:
        return self.single_value(schema | {"type": ["string"]})

    def key_other_than(self, keys: list[str]) -> str:
        return self.rules.add_terminal(f"{PLAIN_STRING} & ~({' | '.join(map(key_literal, keys))})")

    def any_of_its_type(self, schema: Json) -> str:
        types = [name for name in types_of(schema) if name in TYPES]
        return self.single_value({"type": types} if types else {})

    def whole_map(self, schema: Json) -> str | None:
        """For an object with `patternProperties`, since only llguidance can tell keys apart by their patterns.

        None if it cannot compile the object, or would fix the order of some keys within it.
        """
        if self.detail == Detail.SHAPE or not self._may_compile():
            return None
        if any({"properties", "required", "$ref"} & part.keys() for part in subschemas(schema)):
            return None
        return self.rules.add(json_rule(schema, lenient=True)) if self._compiles(schema) else None

    def _value(self, schema: Json) -> str:
        return json_rule(schema, lenient=True)

    def enforceable(self, schema: Json) -> Json:
        """What a single value keeps of its schema, at this detail."""
        schema = value_keywords_of(schema)
        if self.detail == Detail.ALL:
            return schema
        type_only = {"type": schema["type"]} if schema.get("type") else {}
        if self.detail == Detail.WHAT_COMPILES:
            while schema.keys() - {"type"} and self._may_compile():
                if self._compiles(schema):
                    return schema
                schema = weakened(schema)
        return type_only

    def _may_compile(self) -> bool:
        return self.num_trial_compiles < MAX_TRIAL_COMPILES

    def _compiles(self, schema: Json) -> bool:
        self.num_trial_compiles += 1
        return self.compiles(json_rule(schema, lenient=True))


def value_keywords_of(schema: Json) -> Json:
    return {keyword: schema[keyword] for keyword in ("type", *VALUE_KEYWORDS) if schema.get(keyword, []) != []}


def weakened(schema: Json) -> Json:
    """Without its pattern's lookarounds or, if it has none, without its least important keyword."""
    pattern = schema.get("pattern", "")
    start, num_removed = LOOKAROUND.subn("", pattern[:LOOKAROUND_SEARCH_LENGTH])
    if num_removed:
        return schema | {"pattern": start + pattern[LOOKAROUND_SEARCH_LENGTH:]}
    least_important = next(keyword for keyword in VALUE_KEYWORDS if keyword in schema)
    return {keyword: value for keyword, value in schema.items() if keyword != least_important}
