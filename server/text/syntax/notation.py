"""How a call's arguments are written, where that is not JSON."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..json_values import Json

ESCAPING_QUOTES = ('"', "'")


class Constants(NamedTuple):
    true: str
    false: str
    null: str


JSON_CONSTANTS = Constants("true", "false", "null")
PYTHON_CONSTANTS = Constants("True", "False", "None")


@dataclass(frozen=True)
class Literals:
    """A relative of JSON, such as Python's literals."""

    quote: str = '"'  # between any but ESCAPING_QUOTES, text stands as it is. It may be empty
    has_bare_keys: bool = False
    comma: str = ", "
    colon: str = ": "
    constants: Constants = JSON_CONSTANTS

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + self._escape(value) + self.quote
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        if isinstance(value, dict):
            members = [self.write_key(key) + self.colon + self.write(item) for key, item in value.items()]
            return "{" + self.comma.join(members) + "}"
        spelled = json.dumps(value)
        return dict(zip(JSON_CONSTANTS, self.constants, strict=True)).get(spelled, spelled)

    def write_key(self, key: str) -> str:
        return key if self.has_bare_keys else self.write(key)

    def _escape(self, text: str) -> str:
        if self.quote == '"':
            return json_escape(text)
        if self.quote == "'":
            return "\\'".join(json_escape(part).replace('\\"', '"') for part in text.split("'"))
        return text


JSON_LITERALS = Literals()


@dataclass(frozen=True)
class Parameters:
    """Arguments written one by one, as XML's elements or Python's keywords are. Two of them read:

    before_key KEY after_key VALUE after_value separator before_key KEY after_key VALUE after_value
    """

    before_key: str
    after_key: str
    after_value: str
    separator: str
    # A template may write each kind of value in another way. All that is nested in a value follows that value's.
    scalars: Literals = JSON_LITERALS
    arrays: Literals = JSON_LITERALS
    objects: Literals = JSON_LITERALS

    @property
    def has_bare_strings(self) -> bool:
        """If so, only its schema can tell a string from a number."""
        return not self.scalars.quote

    @property
    def after_tag(self) -> str:
        """The whitespace that `after_value` ends with."""
        return self.after_value.removeprefix(self.after_value.rstrip())

    def write(self, arguments: Json) -> str:
        members = [
            self.before_key + key + self.after_key + self._literals_for(value).write(value) + self.after_value
            for key, value in arguments.items()
        ]
        return self.separator.join(members)

    def fixed_texts(self) -> list[str]:
        quotes = [literals.quote for literals in (self.scalars, self.arrays, self.objects)]
        return [self.before_key, self.after_key, self.after_value, self.separator, *quotes]

    def _literals_for(self, value: Any) -> Literals:
        if isinstance(value, list):
            return self.arrays
        return self.objects if isinstance(value, dict) else self.scalars


def json_escape(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
