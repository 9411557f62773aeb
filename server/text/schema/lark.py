"""The pieces of a grammar, in llguidance's dialect of Lark."""

import json
from typing import NamedTuple

from ..json_values import Json

# Fixed whitespace cannot loop, and makes the text between values forced, so that it needs no steps.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

NOTHING = '""'


class Rules(dict[str, str]):
    """The body of each rule, by its name. A name in upper case is a terminal, which the lexer matches whole."""

    num_names = 0

    def new_name(self) -> str:
        self.num_names += 1
        return f"part_{self.num_names}"

    def add(self, body: str) -> str:
        """Return the new rule's name."""
        name = self.new_name()
        self[name] = body
        return name

    def add_terminal(self, body: str) -> str:
        """Only a terminal can say "and" or "not"."""
        name = self.new_name().upper()
        self[name] = body
        return name

    def text(self) -> str:
        return "\n".join(f"{name}: {body}" for name, body in self.items())


class Punctuation(NamedTuple):
    """Pieces of grammar, for what stands around and between an object's members."""

    opening: str
    comma: str
    closing: str


class Bounds(NamedTuple):
    """How many of something there may be."""

    fewest: int = 0
    most: int | None = None

    def after(self, count: int) -> "Bounds":
        """How many more there may be, once there are `count`."""
        fewest = max(self.fewest - count, 0)
        most = None if self.most is None else max(self.most - count, 0)
        return Bounds(fewest, most)


def literal(text: str) -> str:
    """Matches exactly `text`. Lark's strings are JSON's."""
    return json.dumps(text)


def key_literal(key: str) -> str:
    """Matches `key` as JSON writes it, quotes and all."""
    return literal(json.dumps(key, ensure_ascii=False))


def repeated(body: str, bounds: Bounds) -> str:
    """If the bounds contradict each other, the maximum wins."""
    fewest, most = bounds
    if most is None:
        return f"({body}){{{fewest},}}"
    if most == 0:
        return ""
    return f"({body}){{{min(fewest, most)},{most}}}"


def json_rule(schema: Json, lenient: bool = False) -> str:
    """A rule's body that leaves the schema to llguidance. If `lenient`, that ignores the keywords it lacks."""
    options = JSON_STYLE | {"lenient": lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
