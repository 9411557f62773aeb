"""Write a reply's form as a grammar, in llguidance's dialect of Lark."""

import json
import re

from ...model.tokenizer.tokenizer import Tokenizer
from ..engine.grammar import find_fault
from .forced_runs import longest_forced_run
from .form import THINK, THINK_END, ReplyForm
from .json_schema import narrowed
from .loose_schema import Detail, LooseRules, embedded
from .tools import Json

# llguidance works out a forced run whole, however long. With this option each token is drawn under its mask instead.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
LONGEST_FORCED_RUN = 8192  # characters
MOST_CALLS = 16
quoted = json.dumps


class GrammarWriter:
    def __init__(self, form: ReplyForm, tokenizer: Tokenizer, detail: Detail) -> None:
        self.form, self.tokenizer = form, tokenizer
        self.rules = {"ANY": "/(?s:.*)/"}
        self.loose = LooseRules(self.rules, detail, lambda body: not find_fault(f"start: {body}"))

    def write(self) -> str:
        form = self.form
        endings = [self._calls()] if form.tools else []
        if not form.must_call:
            endings.append(self._prose() if form.schema is None else self._json("answer", form.schema, form.is_strict))
        self.rules["start"] = f"{self._reasoning()} ({' | '.join(endings)})"
        longest = max(map(longest_forced_run, [form.schema or {}, *form.tools.values()]))
        options = NO_FORCING if longest > LONGEST_FORCED_RUN else ""
        return options + "\n".join(f"{name}: {body}" for name, body in self.rules.items())

    def _reasoning(self) -> str:
        if self.form.reasoning == "no":
            return ""
        opened = self.form.reasoning == "begun"
        thoughts = self._through("thoughts", "ANY" if opened else f"{self._marker(THINK)} ANY", THINK_END)
        return f"({thoughts} /\\n{{1,2}}/?)" + ("" if opened else "?")

    def _prose(self) -> str:
        # The lexer takes the longest match, so prose must not be able to start as anything else does.
        tools = self.form.tool_format
        banned = [quoted(THINK)] * (self.form.reasoning == "maybe")
        banned += [f"/\\s*/ {quoted(tools.opener)}"] * tools.only_at_start
        self.rules["PROSE"] = " & ".join(["ANY", *(f"~({start} ANY)" for start in banned)])
        return "PROSE"

    def _calls(self) -> str:
        form, tools = self.form, self.form.tool_format
        # An answer in JSON may start as a call does. The lexer cannot go back, so the two must split into like pieces.
        text = in_json_pieces if form.schema is not None else quoted
        heads = [
            (name + tools.middle, self._json(f"tool_{n}", schema, name in form.strict_tools))
            for n, (name, schema) in enumerate(form.tools.items())
        ]
        if not (form.must_call or form.calls_only_at_start):
            opening, before_name = self._through("lead", self._prose(), tools.opener), tools.first
        elif self.tokenizer.is_control(tools.opener):
            opening, before_name = self._marker(tools.opener), tools.first
        elif form.schema is None and not form.must_call:
            opening, before_name = quoted(tools.opener), tools.first
        else:
            opening, before_name = "", tools.opener + tools.first
        self.rules["first_call"] = " | ".join(f"{text(before_name + head)} {rule}" for head, rule in heads)
        if not (form.parallel and tools.between):
            return f"{opening} first_call {quoted(tools.last)}"
        self.rules["next_call"] = " | ".join(f"{quoted(head)} {rule}" for head, rule in heads)
        return f"{opening} first_call ({quoted(tools.between)} next_call){{0,{MOST_CALLS - 1}}} {quoted(tools.last)}"

    def _json(self, name: str, schema: Json, is_strict: bool) -> str:
        self.rules[name] = embedded(narrowed(schema)) if is_strict else self.loose.write(schema)
        return name

    def _through(self, name: str, text: str, marker: str) -> str:
        """A rule for text up to and including the first `marker`."""
        self.rules[name if self.tokenizer.is_control(marker) else f"{name}[lazy]"] = f"{text} {self._marker(marker)}"
        return name

    def _marker(self, marker: str) -> str:
        return f"<[{self.tokenizer.added[marker]}]>" if self.tokenizer.is_control(marker) else quoted(marker)


def in_json_pieces(text: str) -> str:
    return " ".join(map(quoted, re.findall(r'"[^"]*"|[:,] |[{\[]|[^"{\[:,]+', text)))


def write_grammar(form: ReplyForm, tokenizer: Tokenizer, detail: Detail = Detail.ALL) -> str | None:
    """`detail` applies to the schemas that are not strict."""
    return GrammarWriter(form, tokenizer, detail).write() if form.tools or form.schema is not None else None
