"""Write a reply's form as a grammar, in llguidance's dialect of Lark."""

import json
import re

from redpoll.model.tokenizer import Tokenizer
from redpoll.server.text.form import THINK, THINK_END, ReplyForm
from redpoll.server.text.json_schema import narrowed
from redpoll.server.text.tools import Json

# Fixed whitespace cannot loop, and makes the text between values forced, so that it needs no steps.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MOST_CALLS = 16
quoted = json.dumps


class GrammarWriter:
    def __init__(self, form: ReplyForm, tokenizer: Tokenizer) -> None:
        self.form, self.tokenizer = form, tokenizer
        self.rules = {"ANY": "/(?s:.*)/"}

    def write(self) -> str:
        form = self.form
        endings = [self._calls()] if form.tools else []
        if not form.must_call:
            endings.append(self._prose() if form.schema is None else self._json("answer", form.schema))
        self.rules["start"] = f"{self._reasoning()} ({' | '.join(endings)})"
        return "\n".join(f"{name}: {body}" for name, body in self.rules.items())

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
            (name + tools.middle, self._json(f"tool_{n}", schema))
            for n, (name, schema) in enumerate(form.tools.items())
        ]
        if not (form.must_call or form.calls_only_at_start):
            opening, before_name = self._through("lead", self._prose(), tools.opener), tools.first
        elif self._is_control(tools.opener):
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

    def _json(self, name: str, schema: Json) -> str:
        self.rules[name] = f"%json {json.dumps(narrowed(schema) | {'x-guidance': JSON_STYLE})}"
        return name

    def _through(self, name: str, text: str, marker: str) -> str:
        """A rule for text up to and including the first `marker`."""
        self.rules[name if self._is_control(marker) else f"{name}[lazy]"] = f"{text} {self._marker(marker)}"
        return name

    def _is_control(self, marker: str) -> bool:
        return self.tokenizer.added.get(marker) in self.tokenizer.control_ids

    def _marker(self, marker: str) -> str:
        return f"<[{self.tokenizer.added[marker]}]>" if self._is_control(marker) else quoted(marker)


def in_json_pieces(text: str) -> str:
    return " ".join(map(quoted, re.findall(r'"[^"]*"|[:,] |[{\[]|[^"{\[:,]+', text)))


def write_grammar(form: ReplyForm, tokenizer: Tokenizer) -> str | None:
    return GrammarWriter(form, tokenizer).write() if form.tools or form.schema is not None else None
