"""Send a reply in pieces, as one JSON body or as server-sent events, and stop when its client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from itertools import chain

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..errors import ApiError
from .json_writer import json_pieces

Events = AsyncGenerator[Iterable[bytes], None]  # each item is the pieces of all the events that are ready

WRITING_SECONDS = 0.005  # the longest that a reply writes before the event loop gets a turn
JSON_HEADERS = ((b"content-type", b"application/json"),)
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
)


def event(payload: object) -> Iterator[bytes]:
    return chain([b"data: "], json_pieces(payload), [b"\n\n"])


def named_event(name: str, payload: object) -> Iterator[bytes]:
    return chain([b"event: %b\ndata: " % name.encode()], json_pieces(payload), [b"\n\n"])


class Reply(Response):
    """Does its work only once it is being sent, and cancels that if the client disconnects."""

    async def respond(self, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self.respond(send))
        disconnect = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
            await asyncio.wait([work])  # for it to abort what it gave the engine
        if not work.cancelled():
            work.result()  # raises what it raised


class WholeReply(Reply):
    """What `produce` returns, as JSON. It has a Content-Length if it can be written in one turn of the event loop."""

    def __init__(self, produce: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self.produce = produce

    async def respond(self, send: Send) -> None:
        pieces = json_pieces(await self.produce())
        body, is_complete = join_for_one_turn(pieces)
        if is_complete:
            await send_headers(send, [*JSON_HEADERS, (b"content-length", b"%d" % len(body))])
            await end_body(send, body)
        else:
            await send_headers(send, JSON_HEADERS)
            await send_pieces(send, chain([body], pieces))
            await end_body(send)


class StreamedReply(Reply):
    """Server-sent events.

    If the request `may_be_refused`, the headers wait for the first event, so that a refusal gets its own status.
    An error after the headers ends the stream with what `write_error` makes of it.
    """

    def __init__(
        self, events: Events, may_be_refused: bool, write_error: Callable[[ApiError], Iterable[bytes]]
    ) -> None:
        super().__init__()
        self.events = events
        self.may_be_refused = may_be_refused
        self.write_error = write_error

    async def respond(self, send: Send) -> None:
        async with aclosing(self.events):
            first = await anext(self.events) if self.may_be_refused else []
            await send_headers(send, STREAM_HEADERS)
            try:
                await send_pieces(send, first)
                async for pieces in self.events:
                    await send_pieces(send, pieces)
            except ApiError as error:  # the SDK takes a silent close for success
                await send_pieces(send, self.write_error(error))
        await end_body(send)


async def wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return


async def send_headers(send: Send, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(headers)})


async def send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    """Send part of a body. If it is long, other requests get turns in between."""
    remaining = iter(pieces)
    while True:
        body, is_complete = join_for_one_turn(remaining)
        if body:
            await send({"type": "http.response.body", "body": body, "more_body": True})
        if is_complete:
            return
        await asyncio.sleep(0)


async def end_body(send: Send, body: bytes = b"") -> None:
    await send({"type": "http.response.body", "body": body})


def join_for_one_turn(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Join as many pieces as can be made in WRITING_SECONDS, and say whether that was all of them."""
    deadline = time.perf_counter() + WRITING_SECONDS
    taken = []
    for piece in pieces:
        taken.append(piece)
        if time.perf_counter() > deadline:
            return b"".join(taken), False
    return b"".join(taken), True
