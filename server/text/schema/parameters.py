"""Grammar rules for a tool's arguments where they are written one by one, and not as a JSON object."""

from typing import Any

from ..json_values import Json
from ..syntax.notation import JSON_LITERALS, Literals, Parameters
from .keywords import InvalidSchema, subschemas
from .lark import NOTHING, Punctuation, literal
from .literals import LiteralRules
from .loose import LooseWriter
from .spelling import Speller
from .strings import regex_terminal, string_terminal
from .value_types import BRACKETS, KeyTypes, ValueTypes
from .values import NUMBER_KEYWORDS, ValueRules

# A loose writer enforces these only in part.
NOT_STRICT = ("patternProperties", "minProperties", "maxProperties")


def check_enforceable(schema: Json) -> None:
    """For a strict schema, beyond what llguidance demands of one."""
    used = {keyword for part in subschemas(schema) for keyword in NOT_STRICT if keyword in part}
    used.update(keyword for keyword in ("enum", "const") if keyword in schema)
    if used:
        raise InvalidSchema(f"{min(used)} cannot be strict in this model's syntax for calls")


class ParameterWriter(LooseWriter):
    """It writes the outermost object. Each value is left to a writer for the way in which its kind is written."""

    def __init__(
        self,
        root: Json,
        parameters: Parameters,
        key_types: KeyTypes,
        json_rules: ValueRules,
        speller: Speller,
        is_strict: bool,
    ) -> None:
        keys = LiteralRules(json_rules, Literals(has_bare_keys=True, colon=parameters.after_key), speller)
        keys.braces = Punctuation(
            opening=speller.fixed(parameters.before_key),
            comma=speller.fixed(parameters.separator + parameters.before_key),
            closing=NOTHING,
        )
        super().__init__(root, keys)
        self.parameters = parameters
        self.key_types = key_types
        self.speller = speller
        self.is_strict = is_strict
        self.json_rules = json_rules
        self.writers: dict[Literals, LooseWriter] = {}

    def write(self) -> str:
        name = self.rules.add(" | ".join(map(self._object, self.key_types.objects)))
        for writer in self.writers.values():
            writer.finish()
        collectors = [self.key_types.collector, *(writer.collector for writer in self.writers.values())]
        if self.is_strict and any(collector.is_exhausted for collector in collectors):
            raise InvalidSchema("it is too complex")
        return name

    def _empty_object(self) -> str:
        return NOTHING

    def _member(self, key_rule: str, value_schema: Any, key: str | None = None) -> str:
        options = self.key_types.options(value_schema)
        types = self.key_types.of(key)
        alternatives = []
        # The lexer cannot go back, so whatever a bare string could be mistaken for must be in one terminal with it.
        if self.parameters.has_bare_strings and "string" in types.names:
            texts = [option for option in options if option["type"][0] not in BRACKETS]
            options = [option for option in options if option["type"][0] in BRACKETS]
            alternatives += [self._bare_text(texts, types)] if texts else []
        after_value = self.speller.fixed(self.parameters.after_value)
        alternatives += [f"({self._delimited(option)}) {after_value}" for option in options]
        return f"{key_rule} {self.values.colon} {self.rules.add(' | '.join(alternatives))}"

    def _delimited(self, option: Json) -> str:
        """A value that shows its own type."""
        [type_name] = option["type"]
        by_type = {"array": self.parameters.arrays, "object": self.parameters.objects}
        writer = self._writer_for(by_type.get(type_name, self.parameters.scalars))
        return writer.values.single_value(option) if option.get("enum") else writer.of_type(type_name, option)

    def _writer_for(self, literals: Literals) -> LooseWriter:
        if literals not in self.writers:
            is_json = literals == JSON_LITERALS
            values = self.json_rules if is_json else LiteralRules(self.json_rules, literals, self.speller)
            self.writers[literals] = LooseWriter(self.root, values)
        return self.writers[literals]

    def _bare_text(self, options: list[Json], types: ValueTypes) -> str:
        end = self.parameters.after_value
        options = [self.values.enforceable(option) for option in options]
        if options == [{"type": ["string"]}] and types.names == {"string"}:
            # A model may leave out the whitespace before the closing tag, and could then never end the string.
            return f"{self.speller.up_to('ANY', end.strip())} {self.speller.fixed(self.parameters.after_tag)}"
        terminal = " | ".join(f"({self._bare_option(option, types)})" for option in options)
        return f"{self.speller.ended_by(terminal, end.rstrip())} {self.speller.fixed(self.parameters.after_tag)}"

    def _bare_option(self, option: Json, types: ValueTypes) -> str:
        scalars = self.parameters.scalars
        if "enum" in option:
            return " | ".join(literal(scalars.write(value)) for value in option["enum"])
        if option["type"] != ["string"]:
            if self.is_strict and option.keys() & NUMBER_KEYWORDS:
                raise InvalidSchema("a number with bounds cannot also be a string in this model's syntax for calls")
            return regex_terminal(ValueTypes(set(option["type"])).scalar_regex(scalars.constants))
        mistakable = [f"{literal(bracket)} ANY" for name, bracket in BRACKETS.items() if name in types.names]
        if scalar_regex := types.scalar_regex(scalars.constants):
            mistakable.append(regex_terminal(scalar_regex))
        return string_terminal(option) + "".join(f" & ~({each})" for each in mistakable)
