"""Split a reply into reasoning, content and tool calls while it arrives. The grammar guarantees a call's shape."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ...model.tokenizer.tokenizer import Tokenizer
from .form import THINK, THINK_END, ReplyForm
from .stops import StopFinder


class Piece(NamedTuple):
    """A `call` starts a call and holds its name; `arguments` continue the latest call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class ReplyParser:
    """Each state takes text, and returns what it leaves for the next state."""

    def __init__(self, form: ReplyForm, tokenizer: Tokenizer) -> None:
        self.form, self.tokenizer, tools = form, tokenizer, form.tool_format
        # A marker that is a control token is read in its quoted form, which the model cannot spell as text.
        read_as = {
            each: tokenizer.quote(each) if tokenizer.is_control(each) else each
            for each in (THINK, THINK_END, tools.opener)
        }
        self.think, self.think_end, self.opener = read_as[THINK], read_as[THINK_END], read_as[tools.opener]
        markers = [THINK, THINK_END] * (form.reasoning != "no") + [tools.opener] * bool(form.tools)
        self.shown = {tokenizer.added[each]: read_as[each] for each in markers if tokenizer.is_control(each)}
        self.pieces: list[Piece] = []
        self.held = ""
        self.syntax = ""  # what has been read of the text before a call's arguments, or after them
        self.finder = StopFinder([self.think_end])
        self.depth, self.in_string, self.escaped = 0, False, False
        starts = {"no": self._answer_start, "maybe": self._reply_start, "begun": self._reasoning_start}
        self.state: Callable[[str], str] = starts[form.reasoning]

    @property
    def is_reasoning(self) -> bool:
        return self.state in (self._reasoning_start, self._reasoning)

    @property
    def is_content(self) -> bool:
        return self.state in (self._reply_start, self._after_reasoning, self._answer_start, self._content)

    def add(self, text: str, is_last: bool = False) -> list[Piece]:
        while text:
            text = self.state(text)
        if is_last and (self.is_reasoning or self.is_content):
            self._emit("reasoning" if self.is_reasoning else "content", self.held + self.finder.flush())
        elif is_last:
            self._emit("content", self._unfinished_call())
        pieces, self.pieces = self.pieces, []
        return pieces

    def _unfinished_call(self) -> str:
        """A call that ends before its name does is no call, but its text is not dropped."""
        closer = self.form.tool_format.last
        return "" if closer.startswith(self.syntax) else self.syntax.removeprefix(closer)

    def _emit(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, self.tokenizer.unquote(text) if self.shown else text))

    def _enter(self, state: Callable[[str], str], rest: str, until: str = "") -> str:
        self.state, self.held, self.finder = state, "", StopFinder([until])
        return rest

    def _reply_start(self, text: str) -> str:
        self.held += text
        if self.held.startswith(self.think):
            return self._enter(self._reasoning_start, self.held.removeprefix(self.think))
        return "" if self.think.startswith(self.held) else self._enter(self._answer_start, self.held)

    def _reasoning_start(self, text: str) -> str:
        text = text.lstrip("\n")
        return text and self._enter(self._reasoning, text, until=self.think_end)

    def _reasoning(self, text: str) -> str:
        self._emit("reasoning", self.finder.add(text))
        return self._enter(self._after_reasoning, self.finder.held) if self.finder.found else ""

    def _after_reasoning(self, text: str) -> str:
        text = text.lstrip("\n")
        return text and self._enter(self._answer_start, text)

    def _answer_start(self, text: str) -> str:
        form, tools, text = self.form, self.form.tool_format, self.held + text
        if not (form.tools and form.calls_only_at_start):
            return self._enter(self._content, text, until=self.opener if form.tools else "")
        heads = [f"{self.opener}{tools.first}{name}{tools.middle}" for name in form.tools]
        if text.startswith(tuple(heads)):
            return self._open_call(text.removeprefix(self.opener))
        self.held = text
        return "" if any(head.startswith(text) for head in heads) else self._enter(self._content, text)

    def _content(self, text: str) -> str:
        self._emit("content", self.finder.add(text))
        if not self.finder.found:
            return ""
        return self._open_call(self.finder.held)

    def _open_call(self, rest: str) -> str:
        self.syntax = self.opener
        return self._enter(self._before_name, rest, until=self.form.tool_format.first)

    def _before_name(self, text: str) -> str:
        if self.finder.stops:
            self.syntax += text
            self.finder.add(text)
            if not self.finder.found:
                return ""
            text = self.finder.held
            self.syntax = self.syntax.removesuffix(text)
        return self._enter(self._name, text, until=self.form.tool_format.middle)

    def _name(self, text: str) -> str:
        self.syntax += text
        self.held += self.finder.add(text)
        if not self.finder.found:
            return ""
        self._emit("call", self.held)
        self.syntax = ""
        return self._enter(self._arguments, self.finder.held)

    def _after_calls(self, text: str) -> str:
        self.syntax += text
        return ""

    def _arguments(self, text: str) -> str:
        for at, character in enumerate(text, 1):
            if self.in_string:
                self.in_string = self.escaped or character != '"'
                self.escaped = not self.escaped and character == "\\"
                continue
            self.in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")
            if self.depth == 0:
                self._emit("arguments", text[:at])
                between = self.form.tool_format.between
                return self._enter(self._before_name if between else self._after_calls, text[at:], until=between or "")
        self._emit("arguments", text)
        return ""
