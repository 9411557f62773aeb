"""Read a JSON body as clients really send it, and send a reply that stops when its client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json, to_json
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from redpoll.server.api.errors import ApiError


class JsonRequest(Request):
    @property
    def headers(self) -> Headers:
        return Headers({"content-type": "application/json"})  # curl -d calls its JSON a form

    async def json(self) -> Any:
        try:  # unlike json.loads, this refuses NaN, lone surrogates and endless nesting
            return from_json((await self.body()).decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The request body is not valid JSON: {error}.") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(JsonRequest(request.scope, request.receive))

        return handle_json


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
        response = Response(to_json(await self.produce()), media_type="application/json")
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})


def event(payload: object) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


class StreamedReply(Reply):
    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__()
        self.events = events

    async def respond(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": [*headers, (b"x-accel-buffering", b"no")]})
        last = b""
        try:
            async with aclosing(self.events):
                async for body in self.events:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except ApiError as error:  # the SDK takes a silent close for success
            last = event(error.body())
        await send({"type": "http.response.body", "body": last})
