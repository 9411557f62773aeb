"""Read a call's arguments as the model writes them, and pass them on as JSON meanwhile."""

import re

from .reader import Read, Reader, Sink
from .schema.value_types import BRACKETS, KeyTypes, ValueTypes
from .syntax.notation import ESCAPING_QUOTES, JSON_CONSTANTS, Literals, Parameters, json_escape

NUMBER = re.compile(r"[0-9.eE+-]*")
NUMBER_STARTS = "-0123456789"


class ArgumentReader:
    """The grammar guarantees their shape."""

    def __init__(self, reader: Reader, sink: Sink) -> None:
        self.reader = reader
        self.sink = sink

    def json(self) -> Read[None]:
        scanner = JsonScanner()
        while True:
            yield from self.reader.peek()
            text = self.reader.text
            end = scanner.find_end(text)
            self.sink(text[:end])
            self.reader.text = "" if end is None else text[end:]
            if end is not None:
                return

    def parameters(self, parameters: Parameters, key_types: KeyTypes, tail: str) -> Read[None]:
        """`tail` is what follows them, and is read too."""
        self.sink("{")
        before_key = parameters.before_key
        comma = ""
        while (yield from self.reader.take([before_key, tail])) != tail:
            key = yield from self.reader.text_before([parameters.after_key])
            self.sink(f'{comma}"{json_escape(key)}": ')
            yield from self._value(parameters, key_types.of(key))
            before_key = parameters.separator + parameters.before_key
            comma = ", "
        self.sink("}")

    def _value(self, parameters: Parameters, types: ValueTypes) -> Read[None]:
        first = yield from self.reader.peek()
        is_bracketed = any(first == bracket and name in types.names for name, bracket in BRACKETS.items())
        if parameters.has_bare_strings and "string" in types.names and not is_bracketed:
            yield from self._bare_text(parameters, types, first)
            return
        by_bracket = {"[": parameters.arrays, "{": parameters.objects}
        yield from self._literal(by_bracket.get(first, parameters.scalars))
        yield from self.reader.expect(parameters.after_value)

    def _bare_text(self, parameters: Parameters, types: ValueTypes, first: str) -> Read[None]:
        end = parameters.after_value
        stops = [end.rstrip(), end.strip()]
        constants = parameters.scalars.constants
        scalar_starts = NUMBER_STARTS + "".join(constant[0] for constant in constants)
        if first in scalar_starts and types.scalar_regex(constants):  # only its end can tell
            text = yield from self.reader.text_before(stops)
            is_scalar = types.is_scalar(text, constants)
            self.sink(as_json_word(text, parameters.scalars) if is_scalar else f'"{json_escape(text)}"')
        else:
            self.sink('"')
            yield from self.reader.until(stops, self._sink_escaped)
            self.sink('"')
        yield from self.reader.expect(parameters.after_tag)

    def _literal(self, literals: Literals) -> Read[None]:
        """A loop, because a model can nest values deeper than Python can recurse."""
        in_json = {"[": "[", "]": "]", "{": "{", "}": "}", literals.comma: ", ", literals.colon: ": "}
        brackets: list[str] = []  # that are open
        is_at_key = False
        while True:
            mark = yield from self.reader.take([*in_json, literals.quote])
            if mark in in_json:
                self.sink(in_json[mark])
            elif mark:
                yield from self._string(mark)
            elif is_at_key and literals.has_bare_keys:
                key = yield from self.reader.text_before([literals.colon])
                self.sink(f'"{json_escape(key)}": ')
            elif constant := (yield from self.reader.take(literals.constants)):
                self.sink(as_json_word(constant, literals))
            else:
                self.sink((yield from self.reader.character()))
                self.sink((yield from self.reader.run_of(NUMBER)))

            if mark in ("[", "{"):
                brackets.append(mark)
            elif mark in ("]", "}"):
                del brackets[-1:]
            if not brackets:
                return
            is_at_key = brackets[-1] == "{" and mark in ("{", literals.comma)

    def _string(self, quote: str) -> Read[None]:
        """From after its opening quote."""
        self.sink('"')
        stops = [quote, "\\"] if quote in ESCAPING_QUOTES else [quote]
        while (yield from self.reader.until(stops, self._sink_escaped)) != quote:
            escaped = yield from self.reader.character()
            self.sink(escaped if escaped == "'" else "\\" + escaped)
        self.sink('"')

    def _sink_escaped(self, text: str) -> None:
        self.sink(json_escape(text))


def as_json_word(word: str, literals: Literals) -> str:
    return dict(zip(literals.constants, JSON_CONSTANTS, strict=True)).get(word, word)


class JsonScanner:
    """Finds where a JSON object ends, in text that arrives in pieces."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_in_string = False
        self.is_escaped = False

    def find_end(self, text: str) -> int | None:
        """The index just past the bracket that closes it, or None if that is still to come."""
        for index, character in enumerate(text):
            if self.is_escaped:
                self.is_escaped = False
            elif self.is_in_string:
                self.is_escaped = character == "\\"
                self.is_in_string = character != '"'
            else:
                if character == '"':
                    self.is_in_string = True
                elif character in "{[":
                    self.depth += 1
                elif character in "}]":
                    self.depth -= 1
                if self.depth == 0:
                    return index + 1
        return None
