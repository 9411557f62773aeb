"""The rules for single values and keys in a relative of JSON. Numbers are still left to llguidance."""

import re
from typing import Any

from ..json_values import Json
from ..syntax.notation import ESCAPING_QUOTES, Literals
from .keywords import TYPES, InvalidSchema
from .lark import Punctuation, literal
from .spelling import Speller
from .strings import regexes_of, string_terminal
from .values import ValueRules

PLAIN_IN_SINGLE_QUOTES = r"[^'\\\x00-\x1F\x7F]"
ANY_IN_SINGLE_QUOTES = rf"({PLAIN_IN_SINGLE_QUOTES}|\\['\\nrt])"
# It has none of the characters that any notation puts around a key.
BARE_KEY = r"""/[^\s{}\[\]()<>,:="'][^\n{}\[\]()<>,:="']*/"""
BAD_KEY_START = re.compile(r"""[{}\[\]()"']|$""")


class LiteralRules(ValueRules):
    def __init__(self, json_rules: ValueRules, literals: Literals, speller: Speller) -> None:
        super().__init__(json_rules.rules, json_rules.detail, json_rules.compiles)
        self.json_rules = json_rules
        self.literals = literals
        self.speller = speller
        self.comma = literal(literals.comma)
        self.colon = speller.fixed(literals.colon)
        self.braces = Punctuation('"{"', self.comma, '"}"')

    def enforceable(self, schema: Json) -> Json:
        """The trial compiles that this takes are counted for the whole grammar."""
        return self.json_rules.enforceable(schema)

    def whole_map(self, schema: Json) -> None:
        return None

    def key(self, key: str) -> str:
        if not self.literals.has_bare_keys:
            return self.constant(key)
        if self.literals.colon in key or BAD_KEY_START.match(key):
            raise InvalidSchema(f"this model's calls have no way to write the key {key[:40]!r}")
        return literal(key)

    def key_matching(self, schema: Json) -> str:
        if not self.literals.has_bare_keys:
            return super().key_matching(schema)
        return self.rules.add_terminal(f"{BARE_KEY} & {string_terminal(self.enforceable(schema))}")

    def key_other_than(self, keys: list[str]) -> str:
        if self.literals.quote == '"' and not self.literals.has_bare_keys:
            return super().key_other_than(keys)
        other = f"{BARE_KEY} & ~({' | '.join(map(literal, keys))})"
        return self.rules.add_terminal(other) if self.literals.has_bare_keys else self._quoted(other)

    def constant(self, value: Any) -> str:
        """Matches exactly that value."""
        if isinstance(value, list):
            return f'"[" {f" {self.comma} ".join(map(self.constant, value))} "]"'
        if isinstance(value, dict):
            members = [f"{self.key(key)} {self.colon} {self.constant(item)}" for key, item in value.items()]
            return f'"{{" {f" {self.comma} ".join(members)} "}}"'
        if isinstance(value, str) and self.literals.quote not in ESCAPING_QUOTES:
            return self._quoted(literal(value))
        return literal(self.literals.write(value))

    def _value(self, schema: Json) -> str:
        if "enum" in schema:
            return " | ".join(map(self.constant, schema["enum"]))
        return " | ".join(self._of_type(name, schema | {"type": [name]}) for name in schema.get("type") or TYPES)

    def _of_type(self, type_name: str, schema: Json) -> str:
        match type_name:
            case "null":
                return self.constant(None)
            case "boolean":
                return f"{self.constant(True)} | {self.constant(False)}"
            case "string" if self.literals.quote == "'":
                character = PLAIN_IN_SINGLE_QUOTES if regexes_of(schema) else ANY_IN_SINGLE_QUOTES
                return self._quoted(string_terminal(schema, character))
            case "string" if self.literals.quote != '"':
                return self._quoted(string_terminal(schema))
            case "array":
                item = self.single_value({})
                return f'"[" ({item} ({self.comma} {item})*)? "]"'
            case "object":
                member = f"{self.key_matching({})} {self.colon} {self.single_value({})}"
                return f'"{{" ({member} ({self.comma} {member})*)? "}}"'
        return self.json_rules.single_value(schema)

    def _quoted(self, body: str) -> str:
        quote = self.literals.quote
        if quote in ESCAPING_QUOTES:
            return self.rules.add_terminal(f"{literal(quote)} ({body}) {literal(quote)}")
        return f"{self.speller.fixed(quote)} {self.speller.ended_by(body, quote)}"
