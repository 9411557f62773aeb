"""Hand requests to the engine, collect their updates, and abort whatever is left unfinished."""

import asyncio
from collections.abc import Callable
from typing import Self

from ..engine.protocol import PromptReport, Request, Update
from ..ipc.link import EngineLink
from .errors import ApiError

UPDATES_AT_ONCE = 1000  # more can pile up behind a slow client, and would hold up the event loop
FAILURES = frozenset({"error", "bad_grammar", "shutdown"})  # the finish reasons that a client gets as errors


def failure(finish: str | None) -> ApiError:
    if finish == "bad_grammar":
        return ApiError("A schema is too complex to enforce, or nothing can satisfy it.")
    if finish == "shutdown":
        return ApiError("The server shut down before this reply was finished.", status=503)
    return ApiError("The engine failed while generating this reply.", status=500)


class Submission:
    """The engine requests of one HTTP request: one for each choice, or for each input of an encoder.

    Entering the `with` block submits them. Leaving it aborts those that have not been ended, so a failure or a client
    that disconnects frees the engine. `on_prompt` hears of each computed prompt at once, however slow the client is.
    """

    def __init__(
        self,
        engine: EngineLink,
        requests: list[Request],
        on_prompt: Callable[[PromptReport], None] | None = None,
    ) -> None:
        self.engine = engine
        self.requests = requests
        self.on_prompt = on_prompt
        # By request id: the position in `requests` of each that has not been ended, and the updates not yet taken.
        self.running = {request.id: index for index, request in enumerate(requests)}
        self.inbox: dict[int, list[Update]] = {}
        self.arrived = asyncio.Event()

    def __enter__(self) -> Self:
        self.engine.submit(self.requests, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        self.engine.abort(list(self.running))

    async def next_updates(self) -> dict[int, list[Update]]:
        """Wait for updates, and return them by their request's position in `requests`."""
        while True:
            if self.inbox:
                await asyncio.sleep(0)  # a backlog must not keep other requests waiting
            else:
                await self.arrived.wait()
            self.arrived.clear()
            taken = self._take()
            if taken:
                return taken

    def end(self, index: int) -> None:
        """Take no more updates for a request, and stop the engine if it is still working on it."""
        request_id = self.requests[index].id
        del self.running[request_id]
        self.engine.abort([request_id])

    def _receive(self, update: Update) -> None:
        self.inbox.setdefault(update.id, []).append(update)
        self.arrived.set()
        if update.prompt and self.on_prompt:
            self.on_prompt(update.prompt)

    def _take(self) -> dict[int, list[Update]]:
        """Take an equal share of each request's updates from the inbox."""
        taken: dict[int, list[Update]] = {}
        if not self.inbox:
            return taken
        share = max(UPDATES_AT_ONCE // len(self.inbox), 1)
        for request_id, updates in list(self.inbox.items()):
            index = self.running.get(request_id)
            if index is None:  # a stop string ended it, and the engine ran on before it heard
                del self.inbox[request_id]
            elif len(updates) <= share:
                taken[index] = self.inbox.pop(request_id)
            else:
                taken[index] = updates[:share]
                del updates[:share]
        return taken
