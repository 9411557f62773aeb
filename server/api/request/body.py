"""Read a JSON body as clients really send it, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import Headers

from ..errors import ApiError, from_validation
from ..limits import MAX_JSON_CONTAINERS, MAX_JSON_STRINGS, MAX_JSON_VALUES
from ..middleware.request_log import call_of

SMALL_BODY = 32 << 10  # bytes that take less time than the hop to a thread
SLICE = 256 << 10


class JsonRequest(Request):
    schema: type[BaseModel]

    @property
    def headers(self) -> Headers:
        return Headers({"content-type": "application/json"})  # curl -d calls its JSON a form

    async def json(self) -> BaseModel:
        """FastAPI takes fields that are validated already as they are."""
        body = await self.body()
        return self._read(body) if len(body) < SMALL_BODY else await asyncio.to_thread(self._read, body)

    def _read(self, body: bytes) -> BaseModel:
        if len(body) >= SMALL_BODY:
            check_counts(body)
        try:  # unlike json.loads, this refuses NaN, lone surrogates and endless nesting
            fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The request body is not valid JSON: {error}.") from None
        with suppress(AttributeError):
            call_of(self).note_model(fields.get("model"))
        try:
            return self.schema.model_validate(fields)
        except ValidationError as error:
            raise from_validation(error.errors(include_url=False, include_input=False)) from None


class JsonRoute(APIRoute):
    """A route that takes a body calls it `fields`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            request = JsonRequest(request.scope, request.receive)
            request.schema = self.endpoint.__annotations__.get("fields", BaseModel)
            return await handle(request)

        return handle_json


def check_counts(body: bytes) -> None:
    """The parser holds the interpreter's lock throughout, and its time and memory go by values, not bytes."""
    num_quotes = num_values = num_containers = 0
    carried = b""
    for start in range(0, len(body), SLICE):
        text = (carried + body[start : start + SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * text.endswith(b"\\")
        parts = text.split(b'"')
        outside_strings = b"".join(parts[num_quotes % 2 :: 2])
        num_quotes += len(parts) - 1
        num_values += outside_strings.count(b",")
        num_containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        for count, limit, noun in [
            (num_containers, MAX_JSON_CONTAINERS, "arrays and objects"),
            (num_quotes // 2, MAX_JSON_STRINGS, "strings"),
            (num_values, MAX_JSON_VALUES, "values"),
        ]:
            if count > limit:
                raise ApiError(f"The request body's JSON has over {limit:,} {noun}.", code="request_too_large")
