"""One choice's updates from the engine, turned into pieces that are safe to send."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from ...model.tokenizer.tokenizer import Tokenizer
from ..engine.protocol import Finish, Request, Score, Update
from .detokenizer import Detokenizer
from .form import ReplyForm
from .parser import Piece, ReplyParser
from .stops import StopFinder


class Scored(NamedTuple):
    token: int
    score: Score | None  # None for a prompt's first token
    offset: int  # where its text starts


@dataclass(slots=True)
class Delta:
    index: int
    pieces: list[Piece]
    scored: list[Scored]
    finish: Finish | Literal["tool_calls"] | None

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == "content")

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.scored += later.scored
        self.finish = later.finish

    def joined(self) -> "Delta":
        return Delta(self.index, joined(self.pieces), self.scored, self.finish)


def joined(pieces: list[Piece]) -> list[Piece]:
    """Two calls are never neighbours: arguments come between."""
    return [Piece(kind, "".join(each.text for each in run)) for kind, run in groupby(pieces, lambda piece: piece.kind)]


class Choice:
    """With no form, the text continues the prompt and is all content. Stops and logprobs concern content only."""

    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, stops: list[str], form: ReplyForm | None
    ) -> None:
        self.index, self.request = index, request
        self.parser = ReplyParser(form or ReplyForm(), tokenizer)
        self.detokenizer = Detokenizer(tokenizer, starts_text=form is not None, shown=self.parser.shown)
        self.stops = StopFinder(stops)
        self.held: deque[Scored] = deque()  # a token's logprobs spell its text, so they wait with it
        self.num_tokens = self.num_reasoning = self.num_cached = 0
        self.num_parsed = self.num_sent = 0  # characters of content
        self.prompt_scores: list[bytes] = []  # packed
        self.has_called = False
        self.finish: Finish | None = None

    def add(self, updates: list[Update]) -> Delta:
        """Updates after a stop string are dropped: the engine ran on before it heard of the stop."""
        pieces: list[Piece] = []
        for update in updates:
            if not self.finish:
                self._add(update, pieces)
        scored, is_whole = [], self.finish and not (self.stops.found or self.has_called)
        while self.held and (self.held[0].offset < self.num_sent or is_whole):
            scored.append(self.held.popleft())
        finish = "tool_calls" if self.has_called and self.finish == "stop" else self.finish
        return Delta(self.index, joined(pieces) if len(pieces) > 1 else pieces, scored, finish)

    def _add(self, update: Update, pieces: list[Piece]) -> None:
        if update.prompt:
            self.num_cached, self.prompt_scores = update.prompt.num_cached, update.prompt.packed_scores
        token, was_reasoning, offset = update.token, self.parser.is_reasoning, self.num_parsed
        text = "" if token is None or token in self.request.end_tokens else self.detokenizer.add(token)
        parsed = self.parser.add(text + self.detokenizer.flush(), True) if update.finish else self.parser.add(text)
        if token is not None:
            self.num_tokens += 1
            if was_reasoning or self.parser.is_reasoning:
                self.num_reasoning += 1
                self.held.clear()
            elif update.score:
                self.held.append(Scored(token, update.score, offset))
        for piece in parsed:
            if self.stops.found:
                break
            if piece.kind == "content":
                self.num_parsed += len(piece.text)
                self._send(
                    self.stops.add(piece.text) if self.num_tokens >= self.request.min_tokens else piece.text, pieces
                )
            else:
                self._send(self.stops.flush(), pieces)
                self.has_called |= piece.kind == "call"
                pieces.append(piece)
        self.finish = "stop" if self.stops.found else update.finish
        if self.finish and not self.stops.found:
            self._send(self.stops.flush(), pieces)

    def _send(self, content: str, pieces: list[Piece]) -> None:
        if content:
            self.num_sent += len(content)
            pieces.append(Piece("content", content))
