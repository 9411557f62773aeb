"""Write a reply's form as a grammar, in llguidance's dialect of Lark."""

import re

from ...model.tokenizer.tokenizer import Tokenizer
from ..engine.grammar import find_fault
from .form import THINK, THINK_END, ReplyForm
from .json_values import Json
from .schema.detail import Detail
from .schema.forced_runs import longest_forced_run
from .schema.lark import Bounds, Rules, literal, repeated
from .schema.loose import loose_rule
from .schema.strict import strict_rule
from .schema.values import ValueRules

# llguidance works out a forced run whole, however long. With this option each token is drawn under its mask instead.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
MAX_FORCED_RUN = 8192  # characters
MAX_CALLS = 16
ANY_TEXT = "/(?s:.*)/"
NEWLINES_AFTER_REASONING = r"/\n{1,2}/?"
WHITESPACE = r"/\s*/"
# The pieces into which llguidance's lexer cuts JSON.
JSON_LEXEME = re.compile(
    r"""
      "[^"]*"       # a string
    | [:,][ ]       # a separator, with its space
    | [{\[]         # an opening bracket
    | [^"{\[:,]+    # a run of anything else
    """,
    re.VERBOSE,
)


def write_grammar(form: ReplyForm, tokenizer: Tokenizer, detail: Detail = Detail.ALL) -> str | None:
    """None if the reply is free text. `detail` applies to the schemas that are not strict."""
    if not form.tools and form.schema is None:
        return None
    return GrammarWriter(form, tokenizer, detail).write()


class GrammarWriter:
    """Each private method returns a piece of a rule's body, and adds to `rules` whatever that piece refers to."""

    def __init__(self, form: ReplyForm, tokenizer: Tokenizer, detail: Detail) -> None:
        self.form = form
        self.tool_format = form.tool_format
        self.tokenizer = tokenizer
        self.rules = Rules(ANY=ANY_TEXT)
        self.values = ValueRules(self.rules, detail, compiles)

    def write(self) -> str:
        endings = []
        if self.form.tools:
            endings.append(self._calls())
        if not self.form.must_call:
            endings.append(self._content())
        self.rules["start"] = f"{self._reasoning()} ({' | '.join(endings)})"

        schemas = [self.form.schema or {}, *self.form.tools.values()]
        forces_too_much = max(map(longest_forced_run, schemas)) > MAX_FORCED_RUN
        options = NO_FORCING if forces_too_much else ""
        return options + self.rules.text()

    def _reasoning(self) -> str:
        if self.form.reasoning == "no":
            return ""
        has_begun = self.form.reasoning == "begun"
        text = "ANY" if has_begun else f"{self._marker(THINK)} ANY"
        thoughts = self._up_to_marker("thoughts", text, THINK_END)
        reasoning = f"({thoughts} {NEWLINES_AFTER_REASONING})"
        return reasoning if has_begun else f"{reasoning}?"

    def _content(self) -> str:
        if self.form.schema is None:
            return self._prose()
        return self._json("answer", self.form.schema, is_strict=self.form.is_strict)

    def _prose(self) -> str:
        # The lexer takes the longest match, so prose must not be able to start as anything else does.
        banned_starts = []
        if self.form.reasoning == "maybe":
            banned_starts.append(literal(THINK))
        if self.tool_format.only_at_start:
            banned_starts.append(f"{WHITESPACE} {literal(self.tool_format.opener)}")
        self.rules["PROSE"] = "ANY" + "".join(f" & ~({start} ANY)" for start in banned_starts)
        return "PROSE"

    def _calls(self) -> str:
        tool_format = self.tool_format
        arguments_rules = {}  # by the text from the tool's name up to its arguments
        for index, (name, schema) in enumerate(self.form.tools.items()):
            is_strict = name in self.form.strict_tools
            arguments_rules[name + tool_format.after_name] = self._json(f"tool_{index}", schema, is_strict=is_strict)

        opening, before_name = self._opening()
        # An answer in JSON may start as a call does. The lexer cannot go back, so the two must split into like pieces.
        spell = literal if self.form.schema is None else as_json_lexemes
        first_calls = [f"{spell(before_name + head)} {rule}" for head, rule in arguments_rules.items()]
        self.rules["first_call"] = " | ".join(first_calls)
        closer = literal(tool_format.closer)
        if not (self.form.parallel and tool_format.between_calls):
            return f"{opening} first_call {closer}"

        self.rules["next_call"] = " | ".join(f"{literal(head)} {rule}" for head, rule in arguments_rules.items())
        later_calls = repeated(f"{literal(tool_format.between_calls)} next_call", Bounds(most=MAX_CALLS - 1))
        return f"{opening} first_call {later_calls} {closer}"

    def _opening(self) -> tuple[str, str]:
        """What comes before the first tool's name: a piece of grammar, then text that is lexed with that name."""
        form = self.form
        opener = self.tool_format.opener
        before_name = self.tool_format.before_name
        prose_may_come_first = not (form.must_call or form.calls_only_at_start)
        if prose_may_come_first:
            return self._up_to_marker("lead", self._prose(), opener), before_name
        prose_may_come_instead = form.schema is None and not form.must_call
        if prose_may_come_instead or self.tokenizer.is_control(opener):
            return self._marker(opener), before_name
        return "", opener + before_name

    def _json(self, name: str, schema: Json, is_strict: bool) -> str:
        self.rules[name] = strict_rule(schema) if is_strict else loose_rule(schema, self.values)
        return name

    def _up_to_marker(self, name: str, text: str, marker: str) -> str:
        """A rule for `text` up to and including the first `marker`."""
        # Text cannot run past a control token. It can run past other markers, unless the rule is lazy.
        declaration = name if self.tokenizer.is_control(marker) else f"{name}[lazy]"
        self.rules[declaration] = f"{text} {self._marker(marker)}"
        return name

    def _marker(self, marker: str) -> str:
        if self.tokenizer.is_control(marker):
            return f"<[{self.tokenizer.added[marker]}]>"  # the token with this id
        return literal(marker)


def compiles(rule_body: str) -> bool:
    return not find_fault(f"start: {rule_body}")


def as_json_lexemes(text: str) -> str:
    return " ".join(map(literal, JSON_LEXEME.findall(text)))
