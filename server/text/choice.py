"""One choice's updates from the engine, turned into text that is safe to send."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from redpoll.model.tokenizer import Tokenizer
from redpoll.server.engine.protocol import Finish, Request, Score, Update
from redpoll.server.text.detokenizer import Detokenizer
from redpoll.server.text.stops import StopFinder


class Scored(NamedTuple):
    token: int
    score: Score | None  # None for a prompt's first token
    offset: int  # where its text starts


@dataclass(slots=True)
class Delta:
    index: int
    text: str
    scored: list[Scored]
    finish: Finish | None


class Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, stops: list[str], starts_text: bool) -> None:
        self.index, self.request = index, request
        self.detokenizer = Detokenizer(tokenizer, starts_text)
        self.stops = StopFinder(stops)
        self.held: deque[Scored] = deque()  # a token's logprobs spell its text, so they wait with it
        self.num_tokens = self.num_decoded = self.num_sent = 0
        self.num_cached = 0
        self.prompt_scores: list[Score] = []
        self.finish: Finish | None = None

    def add(self, updates: list[Update]) -> Delta:
        """Updates after a stop string are dropped: the engine ran on before it heard of the stop."""
        text = ""
        for update in updates:
            if not self.finish:
                text += self._add(update)
        self.num_sent += len(text)
        scored = []
        while self.held and (self.held[0].offset < self.num_sent or (self.finish and not self.stops.found)):
            scored.append(self.held.popleft())
        return Delta(self.index, text, scored, self.finish)

    def _add(self, update: Update) -> str:
        if update.prompt:
            self.num_cached, self.prompt_scores = update.prompt
        text = ""
        if update.token is not None:
            self.num_tokens += 1
            if update.score:
                self.held.append(Scored(update.token, update.score, self.num_decoded))
            if update.token not in self.request.end_tokens:
                text = self.detokenizer.add(update.token)
        if update.finish:
            text += self.detokenizer.flush()
        self.num_decoded += len(text)
        if self.num_tokens >= self.request.min_tokens:
            text = self.stops.add(text)
        self.finish = "stop" if self.stops.found else update.finish
        return text + self.stops.flush() if self.finish and not self.stops.found else text
