"""Write a reply's form as a grammar, in llguidance's dialect of Lark."""

import re

from ...model.tokenizer.tokenizer import Tokenizer
from ..engine.grammar import find_fault
from .form import ReplyForm
from .json_values import Json
from .schema.detail import Detail
from .schema.forced_runs import longest_forced_run
from .schema.keywords import InvalidSchema
from .schema.lark import Bounds, Rules, literal, repeated
from .schema.loose import loose_rule
from .schema.parameters import ParameterWriter, check_enforceable
from .schema.spelling import Speller
from .schema.strict import strict_rule
from .schema.values import ValueRules
from .syntax.calls import MAX_CALLS, ToolFormat

# llguidance works out a forced run whole, however long. With this option each token is drawn under its mask instead.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
MAX_FORCED_RUN = 8192  # characters
ANY_TEXT = "/(?s:.*)/"
NEWLINES_AFTER_REASONING = r"/\n{1,2}/?"
WHITESPACE = r"/\s*/"
SHORTEST_CALL_START = 4  # characters. One that is shorter, such as a bracket, may well start prose
# The pieces into which llguidance's lexer cuts JSON.
JSON_LEXEME = re.compile(
    r"""
      "[^"]*"       # a string
    | [:,][ ]       # a separator, with its space
    | [^"{\[:,]+    # a run with none of those, and no opening bracket
    | .
    """,
    re.VERBOSE,
)


def write_grammar(form: ReplyForm, tokenizer: Tokenizer, detail: Detail = Detail.ALL) -> str | None:
    """None if the reply is free text. `detail` applies to the schemas that are not strict."""
    return None if form.is_free_text else GrammarWriter(form, tokenizer, detail).write()


class GrammarWriter:
    """Each private method returns a piece of a rule's body, and adds to `rules` whatever that piece refers to."""

    def __init__(self, form: ReplyForm, tokenizer: Tokenizer, detail: Detail) -> None:
        self.form = form
        self.channels = form.channels
        self.rules = Rules(ANY=ANY_TEXT)
        self.speller = Speller(self.rules, tokenizer)
        self.values = ValueRules(self.rules, detail, compiles)
        self.arguments: dict[str, str] = {}  # each tool's rule

    def write(self) -> str:
        endings: list[str] = []
        if self.form.tools:
            self.arguments = {name: self._arguments(name) for name in self.form.tools}
            endings += map(self._calls, self.form.tool_formats)
        if not self.form.must_call:
            endings.append(f"{self.speller.fixed(self.channels.answer)} {self._content()}")
        self.rules["start"] = f"{self._reasoning()} ({' | '.join(endings)})"

        schemas = [self.form.schema or {}, *self.form.tools.values()]
        forces_too_much = max(map(longest_forced_run, schemas)) > MAX_FORCED_RUN
        options = NO_FORCING if forces_too_much else ""
        return options + self.rules.text()

    def _reasoning(self) -> str:
        if self.form.reasoning == "no":
            return ""
        thoughts = self.speller.up_to("ANY", self.channels.think_end)
        if not self.channels.answer:
            thoughts += f" {NEWLINES_AFTER_REASONING}"
        if self.form.reasoning == "begun":
            return thoughts
        return f"({self.speller.fixed(self.channels.think)} {thoughts})?"

    def _content(self) -> str:
        if self.form.schema is None:
            return self._prose()
        return self._json(self.form.schema, is_strict=self.form.is_strict)

    def _prose(self) -> str:
        # The lexer takes the longest match, so prose must not be able to start as anything else does.
        banned_starts = []
        if self.form.reasoning == "maybe" and not self.channels.answer:
            banned_starts.append(literal(self.channels.think))
        if self.form.tools and self.form.calls_only_at_start and not self.channels.answer:
            banned_starts += [f"{WHITESPACE} {literal(start)}" for start in self._call_starts()]
        self.rules["PROSE"] = "ANY" + "".join(f" & ~({start} ANY)" for start in banned_starts)
        return "PROSE"

    def _call_starts(self) -> list[str]:
        tool_format = self.form.tool_format
        start = tool_format.opener + tool_format.before_name
        if len(start) >= SHORTEST_CALL_START and not tool_format.has_ids:
            return [start]
        return [tool_format.opener + tool_format.head(name, self.form.call_id(0)) for name in self.form.tools]

    def _calls(self, tool_format: ToolFormat) -> str:
        lead = ""
        tag = ""
        if not (self.form.must_call or self.form.calls_only_at_start):
            tag = tool_format.tag
            lead = self.speller.up_to(self._prose(), tag)
        first_call = self._call(tool_format, 0, before=tool_format.opener, written=tag)
        return f"{lead} {first_call} {self._later_calls(tool_format)} {self.speller.fixed(tool_format.closer)}"

    def _later_calls(self, tool_format: ToolFormat) -> str:
        separator = tool_format.separator
        if separator is None or not self.form.parallel:
            return ""
        if not tool_format.has_ids:
            return repeated(self._call(tool_format, 1, before=separator), Bounds(most=MAX_CALLS - 1))
        later = ""
        for index in reversed(range(1, MAX_CALLS)):
            later = self.rules.add(f"{self._call(tool_format, index, before=separator)} {later}") + "?"
        return later

    def _call(self, tool_format: ToolFormat, index: int, before: str, written: str = "") -> str:
        """Of any tool. `written` is the start of its text, if that has been matched already."""
        call_id = self.form.call_id(index)
        # An answer in JSON may start as a call does. The lexer cannot go back, so the two must split into like pieces.
        spell = as_json_lexemes if index == 0 and self.form.schema is not None else literal
        alternatives = []
        for name, arguments in self.arguments.items():
            head = (before + tool_format.head(name, call_id)).removeprefix(written)
            alternatives.append(f"{self.speller.fixed(head, spell)} {arguments}")
        return self.rules.add(f"({' | '.join(alternatives)}) {self.speller.fixed(tool_format.tail(call_id))}")

    def _arguments(self, tool: str) -> str:
        schema = self.form.tools[tool]
        is_strict = tool in self.form.strict_tools
        parameters = self.form.tool_format.parameters
        if not parameters:
            return self._json(schema, is_strict)
        if is_strict:
            check_enforceable(schema)
            if fault := find_fault(f"start: {strict_rule(schema)}"):
                raise InvalidSchema(fault)
        # The parser goes by the keys' types, so those are always enforced.
        detail = Detail.ALL if is_strict else min(self.values.detail, Detail.SHAPE)
        key_types = self.form.key_types(tool)
        return ParameterWriter(schema, parameters, key_types, self.values.at(detail), self.speller, is_strict).write()

    def _json(self, schema: Json, is_strict: bool) -> str:
        return self.rules.add(strict_rule(schema)) if is_strict else loose_rule(schema, self.values)


def compiles(rule_body: str) -> bool:
    return not find_fault(f"start: {rule_body}")


def as_json_lexemes(text: str) -> str:
    return " ".join(map(literal, JSON_LEXEME.findall(text)))
