"""Read text that arrives in pieces as if it were all there. A read is a generator, which yields to wait for more."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

from .stops import StopFinder

Found = TypeVar("Found")
Read = Generator[None, None, Found]
Sink = Callable[[str], object]


class TextEnded(Exception):
    pass


class Reader:
    def __init__(self, as_read: Callable[[str], str]) -> None:
        """`as_read` gives the form in which a fixed text arrives."""
        self.as_read = cache(as_read)
        self.text = ""  # that has arrived, and is not yet read
        self.has_ended = False

    def peek(self) -> Read[str]:
        """The next character."""
        while not self.text:
            yield from self._wait()
        return self.text[0]

    def character(self) -> Read[str]:
        character = yield from self.peek()
        self.text = self.text[1:]
        return character

    def take(self, options: Iterable[str]) -> Read[str | None]:
        """Read the longest of these that comes next, if any does."""
        possible = {self.as_read(option): option for option in options if option}
        while not self.has_ended and any(text.startswith(self.text) and text != self.text for text in possible):
            yield
        longest = max(filter(self.text.startswith, possible), key=len, default="")
        self.text = self.text.removeprefix(longest)
        return possible.get(longest)

    def expect(self, fixed: str) -> Read[None]:
        """Pass over what the grammar has put next."""
        length = len(self.as_read(fixed))
        while len(self.text) < length:
            yield from self._wait()
        self.text = self.text[length:]

    def run_of(self, characters: re.Pattern[str]) -> Read[str]:
        """The pattern matches any number of them."""
        run = ""
        while True:
            match = characters.match(self.text)
            assert match
            run += match[0]
            self.text = self.text[match.end() :]
            if self.text or self.has_ended:
                return run
            yield

    def until(self, stops: list[str], sink: Sink) -> Read[str]:
        """Pass on the text before the first stop as soon as it is certain. Read that stop too, and return it."""
        by_text = {self.as_read(stop): stop for stop in stops}
        finder = StopFinder(list(by_text))
        while True:
            sink(finder.add(self.text))
            if finder.found:
                self.text = finder.held
                return by_text[finder.found]
            self.text = ""
            if self.has_ended:
                sink(finder.flush())
                raise TextEnded
            yield

    def text_before(self, stops: list[str]) -> Read[str]:
        """All of it at once. The stop is read too."""
        parts: list[str] = []
        yield from self.until(stops, parts.append)
        return "".join(parts)

    def put_back(self, fixed: str) -> None:
        self.text = self.as_read(fixed) + self.text

    def rest(self) -> Read[str]:
        while not self.has_ended:
            yield
        return self.text

    def _wait(self) -> Read[None]:
        if self.has_ended:
            raise TextEnded
        yield
