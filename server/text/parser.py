"""Split a reply into reasoning, content and tool calls while it arrives. The grammar guarantees a call's shape."""

import re
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from ...model.tokenizer.tokenizer import Tokenizer
from .arguments import ArgumentReader
from .form import ReplyForm
from .reader import Read, Reader, TextEnded
from .syntax.calls import ToolFormat

PieceKind = Literal["reasoning", "content", "call", "arguments"]
NEWLINES = re.compile(r"\n*")


class Piece(NamedTuple):
    """A `call` starts a call and holds its name; `arguments` continue the latest call, in JSON."""

    kind: PieceKind
    text: str


class ReplyParser:
    """`shown` has the control tokens that mean something in this reply, each with the text to give the parser for it.

    That is its quoted form, which the model cannot spell as text.
    """

    def __init__(self, form: ReplyForm, tokenizer: Tokenizer) -> None:
        self.form = form
        self.tokenizer = tokenizer
        self.shown = {token: tokenizer.quote(tokenizer.decode([token])) for token in self._control_tokens()}
        self.pieces: list[Piece] = []  # not yet returned
        self.is_reasoning = form.reasoning == "begun"
        self.reader = Reader(self._as_read)
        self.reading = self._reply()

    def add(self, text: str, is_last: bool = False) -> list[Piece]:
        """Return the pieces that are now certain. With the last text, that is all of them."""
        self.reader.text += text
        self.reader.has_ended = is_last
        next(self.reading, None)
        pieces = self.pieces
        self.pieces = []
        return pieces

    def _control_tokens(self) -> set[int]:
        channels = self.form.channels
        texts = [channels.answer]
        if self.form.reasoning != "no":
            texts += [channels.think, channels.think_end]
        if self.form.tools:
            texts += [text for tool_format in self.form.tool_formats for text in tool_format.fixed_texts()]
        return {part for text in texts for part in self.tokenizer.split_at_controls(text) if isinstance(part, int)}

    def _as_read(self, fixed: str) -> str:
        parts = self.tokenizer.split_at_controls(fixed)
        return "".join(part if isinstance(part, str) else self.shown[part] for part in parts)

    def _emit(self, kind: PieceKind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, self.tokenizer.unquote(text) if self.shown else text))

    def _reply(self) -> Read[None]:
        with suppress(TextEnded):
            yield from self._reasoning()
            yield from self._answer()

    def _reasoning(self) -> Read[None]:
        channels = self.form.channels
        if self.form.reasoning == "maybe" and (yield from self.reader.take([channels.think])):
            self.is_reasoning = True
        if self.is_reasoning:
            yield from self.reader.run_of(NEWLINES)
            yield from self.reader.until([channels.think_end], partial(self._emit, "reasoning"))
            self.is_reasoning = False
            yield from self.reader.run_of(NEWLINES)

    def _answer(self) -> Read[None]:
        form = self.form
        emit_content = partial(self._emit, "content")
        if form.tools and not form.calls_only_at_start:
            tag = yield from self.reader.until([form.tool_format.tag], emit_content)
            self.reader.put_back(tag)
        if form.tools:
            yield from self._calls()
        # A call that ends before its arguments start is no call, but its text is not dropped.
        yield from self.reader.take([form.channels.answer])
        yield from self.reader.until([], emit_content)

    def _calls(self) -> Read[None]:
        """If there are any. It takes a tool's whole name to tell."""
        tool_format = yield from self._call(0, {each: each.opener for each in self.form.tool_formats})
        if not tool_format:
            return
        if tool_format.separator is not None:
            for index in count(1):
                if not (yield from self._call(index, {tool_format: tool_format.separator})):
                    break
        rest = yield from self.reader.rest()
        if self._as_read(tool_format.closer).startswith(rest):
            raise TextEnded

    def _call(self, index: int, leads: dict[ToolFormat, str]) -> Read[ToolFormat | None]:
        """`leads` has what would come before it, in each format that it may have. Return the one that it has."""
        call_id = self.form.call_id(index)
        heads = {
            lead + tool_format.head(name, call_id): (tool_format, name)
            for tool_format, lead in leads.items()
            for name in self.form.tools
        }
        head = yield from self.reader.take(heads)
        if head is None:
            return None
        tool_format, name = heads[head]
        self._emit("call", name)
        arguments = ArgumentReader(self.reader, partial(self._emit, "arguments"))
        tail = tool_format.tail(call_id)
        if tool_format.parameters:
            yield from arguments.parameters(tool_format.parameters, self.form.key_types(name), tail)
        else:
            yield from arguments.json()
            yield from self.reader.expect(tail)
        return tool_format
