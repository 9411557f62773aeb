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
    """Keeps track of who listens to each request. A subclass carries the messages, and calls `_deliver`."""

    loaded: list[Loaded]  # by model

    def __init__(self) -> None:
        self.ids = itertools.count()  # for new requests
        self.listeners: dict[int, Listener] = {}  # by the id of each request in progress
        self.levels: Tally = Counter()  # as of the last Report
        self.totals: Tally = Counter()  # the counts of all Reports
        self.lost = asyncio.Event()  # set when the engine has gone for good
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
        for request in requests:
            self.listeners[request.id] = listener
        if self.lost.is_set():
            self.end_all("error")
        else:
            self._send_requests(requests)

    def abort(self, ids: list[int]) -> None:
        """Their listeners hear no more. Requests that have already ended are ignored."""
        in_progress = []
        for request_id in ids:
            if request_id in self.listeners:
                del self.listeners[request_id]
                in_progress.append(request_id)
        if in_progress and not self.lost.is_set():
            self._send_abort(in_progress)

    def end_all(self, finish: Finish) -> None:
        """Abort every request, and tell its listener why."""
        listeners = dict(self.listeners)
        self.abort(list(listeners))
        for request_id, listener in listeners.items():
            listener(Update(request_id, finish=finish))

    def _deliver(self, update: Update) -> None:
        listener = self.listeners.get(update.id)
        if listener is None:  # it was aborted while the update was on its way
            return
        if update.finish:
            del self.listeners[update.id]
        listener(update)
