"""What the routes need of an engine, whether it is one process or many replicas."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

from ..engine.protocol import Finish, Request, Update
from .messages import Loaded, Tally

Listener = Callable[[Update], None]


class EngineLink(ABC):
    loaded: list[Loaded]

    def __init__(self) -> None:
        self.ids = itertools.count()
        self.listeners: dict[int, Listener] = {}
        self.levels: Tally = Counter()  # as of the last Report
        self.totals: Tally = Counter()
        self.lost = asyncio.Event()  # for good
        self.why_lost = ""

    @abstractmethod
    async def connect(self) -> None:
        """Start listening to the engine, on the running event loop."""

    @abstractmethod
    def is_healthy(self) -> bool: ...

    @abstractmethod
    def _send_requests(self, requests: list[Request]) -> None: ...

    @abstractmethod
    def _send_abort(self, ids: list[int]) -> None: ...

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """The listener hears each request's updates, up to its last or until it is aborted."""
        self.listeners.update((request.id, listener) for request in requests)
        if self.lost.is_set():
            self.end_all("error")
        else:
            self._send_requests(requests)

    def abort(self, ids: list[int]) -> None:
        if (live := [each for each in ids if self.listeners.pop(each, None)]) and not self.lost.is_set():
            self._send_abort(live)

    def end_all(self, finish: Finish) -> None:
        listeners = dict(self.listeners)
        self.abort(list(listeners))
        for request_id, listener in listeners.items():
            listener(Update(request_id, None, None, finish, None))

    def _deliver(self, update: Update) -> None:
        if listener := (self.listeners.pop if update.finish else self.listeners.get)(update.id, None):
            listener(update)
