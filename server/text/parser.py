"""Split a reply into reasoning, content and tool calls while it arrives. The grammar guarantees a call's shape."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ...model.tokenizer.tokenizer import Tokenizer
from .form import THINK, THINK_END, ReplyForm
from .stops import StopFinder

PieceKind = Literal["reasoning", "content", "call", "arguments"]
State = Callable[[str], str]


class Piece(NamedTuple):
    """A `call` starts a call and holds its name; `arguments` continue the latest call."""

    kind: PieceKind
    text: str


class ReplyParser:
    """A state machine. Each state is a method that takes text, and returns what it leaves for the next state.

    The states come in this order, though a reply may start at a later one or skip some:

        reply_start, reasoning_start, reasoning, after_reasoning, answer_start, content,
        then before_name, name and arguments for each call, then after_calls
    """

    def __init__(self, form: ReplyForm, tokenizer: Tokenizer) -> None:
        self.form = form
        self.tool_format = form.tool_format
        self.tokenizer = tokenizer
        self.think = self._as_read(THINK)
        self.think_end = self._as_read(THINK_END)
        self.opener = self._as_read(self.tool_format.opener)
        self.shown = self._control_markers()

        self.pieces: list[Piece] = []  # not yet returned
        self.held = ""  # text that the current state cannot pass on yet
        self.finder = StopFinder([])  # looks for the text that ends the current state
        self.call_syntax = ""  # what has been read since the opener, or since the last call's arguments
        self.arguments_scanner = JsonScanner()
        first_states = {"no": self._answer_start, "maybe": self._reply_start, "begun": self._reasoning_start}
        self.state: State = first_states[form.reasoning]
        self.is_reasoning = form.reasoning == "begun"
        self.is_in_calls = False

    def _as_read(self, marker: str) -> str:
        """A marker that is a control token is read in its quoted form, which the model cannot spell as text."""
        return self.tokenizer.quote(marker) if self.tokenizer.is_control(marker) else marker

    def _control_markers(self) -> dict[int, str]:
        """The control tokens that mean something in this reply, each with the text for the detokenizer to give it."""
        markers = []
        if self.form.reasoning != "no":
            markers += [THINK, THINK_END]
        if self.form.tools:
            markers.append(self.tool_format.opener)
        controls = filter(self.tokenizer.is_control, markers)
        return {self.tokenizer.added[marker]: self._as_read(marker) for marker in controls}

    def add(self, text: str, is_last: bool = False) -> list[Piece]:
        """Return the pieces that are now certain. With the last text, that is all of them."""
        while text:
            text = self.state(text)
        if is_last:
            self._flush()
        pieces = self.pieces
        self.pieces = []
        return pieces

    def _flush(self) -> None:
        if not self.is_in_calls:
            self._emit("reasoning" if self.is_reasoning else "content", self.held + self.finder.flush())
            return
        # A call that ends before its name does is no call, but its text is not dropped.
        closer = self.tool_format.closer
        if not closer.startswith(self.call_syntax):
            self._emit("content", self.call_syntax.removeprefix(closer))

    def _emit(self, kind: PieceKind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, self.tokenizer.unquote(text) if self.shown else text))

    def _enter(self, state: State, until: str = "") -> None:
        self.state = state
        self.is_reasoning = state in (self._reasoning_start, self._reasoning)
        self.held = ""
        self.finder = StopFinder([until])

    def _reply_start(self, text: str) -> str:
        """Wait to see whether the reply starts with reasoning."""
        text = self.held + text
        if text.startswith(self.think):
            self._enter(self._reasoning_start)
            return text.removeprefix(self.think)
        if self.think.startswith(text):
            self.held = text
            return ""
        self._enter(self._answer_start)
        return text

    def _reasoning_start(self, text: str) -> str:
        text = text.lstrip("\n")
        if text:
            self._enter(self._reasoning, until=self.think_end)
        return text

    def _reasoning(self, text: str) -> str:
        self._emit("reasoning", self.finder.add(text))
        if not self.finder.found:
            return ""
        rest = self.finder.held
        self._enter(self._after_reasoning)
        return rest

    def _after_reasoning(self, text: str) -> str:
        text = text.lstrip("\n")
        if text:
            self._enter(self._answer_start)
        return text

    def _answer_start(self, text: str) -> str:
        """If calls can come only here, wait to see whether one does. It takes a tool's whole name to tell."""
        text = self.held + text
        if not self.form.tools:
            self._enter(self._content)
            return text
        if not self.form.calls_only_at_start:
            self._enter(self._content, until=self.opener)
            return text

        before_name = self.opener + self.tool_format.before_name
        call_starts = tuple(before_name + name + self.tool_format.after_name for name in self.form.tools)
        if text.startswith(call_starts):
            self._open_calls()
            return text.removeprefix(self.opener)
        if any(start.startswith(text) for start in call_starts):
            self.held = text
            return ""
        self._enter(self._content)
        return text

    def _content(self, text: str) -> str:
        self._emit("content", self.finder.add(text))
        if not self.finder.found:
            return ""
        rest = self.finder.held
        self._open_calls()
        return rest

    def _open_calls(self) -> None:
        self.is_in_calls = True
        self.call_syntax = self.opener
        self._enter(self._before_name, until=self.tool_format.before_name)

    def _before_name(self, text: str) -> str:
        if self.finder.stops:  # in some formats the name follows the opener at once
            self.call_syntax += text
            self.finder.add(text)
            if not self.finder.found:
                return ""
            text = self.finder.held
            self.call_syntax = self.call_syntax.removesuffix(text)  # the next state reads it again
        self._enter(self._name, until=self.tool_format.after_name)
        return text

    def _name(self, text: str) -> str:
        self.call_syntax += text
        self.held += self.finder.add(text)
        if not self.finder.found:
            return ""
        self._emit("call", self.held)
        self.call_syntax = ""
        rest = self.finder.held
        self._enter(self._arguments)
        return rest

    def _arguments(self, text: str) -> str:
        end = self.arguments_scanner.find_end(text)
        if end is None:
            self._emit("arguments", text)
            return ""
        self._emit("arguments", text[:end])
        if self.tool_format.between_calls:
            self._enter(self._before_name, until=self.tool_format.between_calls)
        else:
            self._enter(self._after_calls)
        return text[end:]

    def _after_calls(self, text: str) -> str:
        self.call_syntax += text
        return ""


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
