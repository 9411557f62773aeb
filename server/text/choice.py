"""One choice's updates from the engine, turned into pieces that are safe to send.

A token passes through the detokenizer, the parser and the stop finder, and each may hold some of its text back.
"""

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
    """A token with its logprobs."""

    token: int
    score: Score | None  # None for a prompt's first token
    offset: int  # where its text starts, in characters of content


@dataclass(slots=True)
class Delta:
    """What is new in a choice."""

    index: int  # of the choice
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
    """Make one piece of neighbours of the same kind. Two calls are never neighbours: arguments come between."""
    runs = groupby(pieces, lambda piece: piece.kind)
    return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]


class Choice:
    """With no form, the text continues the prompt and is all content. Stops and logprobs concern content only."""

    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, stops: list[str], form: ReplyForm | None
    ) -> None:
        self.index = index
        self.request = request
        self.parser = ReplyParser(form or ReplyForm(), tokenizer)
        self.detokenizer = Detokenizer(tokenizer, starts_text=form is not None, shown=self.parser.shown)
        self.stop_finder = StopFinder(stops)

        self.num_tokens = 0
        self.num_reasoning = 0  # of those tokens
        self.num_cached = 0  # of the prompt's tokens
        self.prompt_scores: list[bytes] = []  # packed

        self.held_scores: deque[Scored] = deque()  # a token's logprobs spell its text, so they wait with it
        self.parsed_length = 0  # the characters of content that the parser has given
        self.sent_length = 0  # those of them that have passed the stop finder
        self.has_called = False
        self.finish: Finish | None = None

    def add(self, updates: list[Update]) -> Delta:
        pieces: list[Piece] = []
        for update in updates:
            if self.finish:  # after a stop string, the engine runs on until it hears of it
                break
            self._add_update(update, pieces)
        if len(pieces) > 1:
            pieces = joined(pieces)
        scored = self._release_scores() if self.held_scores else []
        finish = "tool_calls" if self.has_called and self.finish == "stop" else self.finish
        return Delta(self.index, pieces, scored, finish)

    def _add_update(self, update: Update, pieces: list[Piece]) -> None:
        if update.prompt:
            self.num_cached = update.prompt.num_cached
            self.prompt_scores = update.prompt.packed_scores
        for piece in self._parse(update):
            if piece.kind == "content":
                self._add_content(piece.text, pieces)
            else:
                self._send(self.stop_finder.flush(), pieces)  # a stop string cannot span another kind of piece
                pieces.append(piece)
                if piece.kind == "call":
                    self.has_called = True
            if self.stop_finder.found:
                self.finish = "stop"
                return
        if update.finish:
            self.finish = update.finish
            self._send(self.stop_finder.flush(), pieces)

    def _parse(self, update: Update) -> list[Piece]:
        """Read an update's token, if it has one, and count it."""
        token = update.token
        text = ""
        if token is not None and token not in self.request.end_tokens:
            text = self.detokenizer.add(token)
        if update.finish:
            text += self.detokenizer.flush()
        was_reasoning = self.parser.is_reasoning
        pieces = self.parser.add(text, is_last=update.finish is not None)
        if token is None:
            return pieces

        self.num_tokens += 1
        if was_reasoning or self.parser.is_reasoning:
            self.num_reasoning += 1
            self.held_scores.clear()  # they were for the start of the marker that opened the reasoning
        elif update.score:
            self.held_scores.append(Scored(token, update.score, offset=self.parsed_length))
        return pieces

    def _add_content(self, text: str, pieces: list[Piece]) -> None:
        self.parsed_length += len(text)
        if self.num_tokens >= self.request.min_tokens:  # until then, stop strings do not count
            text = self.stop_finder.add(text)
        self._send(text, pieces)

    def _send(self, content: str, pieces: list[Piece]) -> None:
        if content:
            self.sent_length += len(content)
            pieces.append(Piece("content", content))

    def _release_scores(self) -> list[Scored]:
        """Those of the tokens whose text has begun to go out.

        At the end the others go too, unless they spell a stop string or a call.
        """
        releases_all = self.finish and not self.stop_finder.found and not self.has_called
        released = []
        while self.held_scores and (releases_all or self.held_scores[0].offset < self.sent_length):
            released.append(self.held_scores.popleft())
        return released
