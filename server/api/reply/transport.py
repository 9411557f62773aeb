"""Send a reply in pieces, and stop when its client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from itertools import chain

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..errors import ApiError
from .json_writer import json_pieces

WRITING_SECONDS = 0.005  # between two turns of the event loop
Events = AsyncGenerator[Iterable[bytes], None]


class Reply(Response):
    """Does its work only once it is being sent, and cancels that if the client disconnects."""

    async def respond(self, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self.respond(send))

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        watcher = asyncio.create_task(watch())
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()


class WholeReply(Reply):
    def __init__(self, produce: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self.produce = produce

    async def respond(self, send: Send) -> None:
        pieces = json_pieces(await self.produce())
        (body, is_last), headers = take(pieces), [(b"content-type", b"application/json")]
        if is_last:
            headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if not is_last:
            await send_pieces(send, chain([body], pieces))
        await send({"type": "http.response.body", "body": body if is_last else b""})


def event(payload: object) -> Iterator[bytes]:
    return chain([b"data: "], json_pieces(payload), [b"\n\n"])


class StreamedReply(Reply):
    def __init__(self, events: Events, may_be_refused: bool, failed: Callable[[ApiError], Iterable[bytes]]) -> None:
        """If the engine may yet refuse the request, the headers wait for its first word. `failed` ends the stream."""
        super().__init__()
        self.events, self.may_be_refused, self.failed = events, may_be_refused, failed

    async def respond(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        async with aclosing(self.events):
            first = await anext(self.events) if self.may_be_refused else []
            await send(
                {"type": "http.response.start", "status": 200, "headers": [*headers, (b"x-accel-buffering", b"no")]}
            )
            try:
                await send_pieces(send, first)
                async for pieces in self.events:
                    await send_pieces(send, pieces)
            except ApiError as error:  # the SDK takes a silent close for success
                await send_pieces(send, self.failed(error))
        await send({"type": "http.response.body", "body": b""})


def take(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """As many as can be written in one turn, and whether those are the last."""
    taken, deadline = [], time.perf_counter() + WRITING_SECONDS
    for piece in pieces:
        taken.append(piece)
        if time.perf_counter() > deadline:
            return b"".join(taken), False
    return b"".join(taken), True


async def send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    remaining, is_last = iter(pieces), False
    while not is_last:
        body, is_last = take(remaining)
        if body:
            await send({"type": "http.response.body", "body": body, "more_body": True})
        if not is_last:
            await asyncio.sleep(0)
