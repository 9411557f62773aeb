"""Read a JSON body as clients really send it, without holding up the event loop."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import Headers

from ..errors import ApiError, validation_error
from ..limits import KIB, MAX_JSON_CONTAINERS, MAX_JSON_STRINGS, MAX_JSON_VALUES
from ..record import record_of

SMALL_BODY_BYTES = 32 * KIB  # reading fewer takes less time than the hop to a thread
BYTES_COUNTED_AT_ONCE = 256 * KIB
BACKSLASH = b"\\"
QUOTE = b'"'


class JsonRoute(APIRoute):
    """A route whose body is read by JsonRequest. Its endpoint must call the body's parameter `fields`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        schema = self.endpoint.__annotations__.get("fields", BaseModel)

        async def handle_json(request: Request) -> Response:
            return await handle(JsonRequest(request, schema))

        return handle_json


class JsonRequest(Request):
    """Parses and validates its body itself, so that a large one can go to a thread."""

    def __init__(self, request: Request, schema: type[BaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self.schema = schema

    @property
    def headers(self) -> Headers:
        """The body is JSON whatever the client says: `curl -d` calls it a form."""
        return Headers({"content-type": "application/json"})

    async def json(self) -> BaseModel:
        """Return the validated fields, which FastAPI then passes on as they are."""
        body = await self.body()
        if len(body) < SMALL_BODY_BYTES:
            return self._read(body)
        return await asyncio.to_thread(self._read_large, body)

    def _read_large(self, body: bytes) -> BaseModel:
        check_json_counts(body)
        return self._read(body)

    def _read(self, body: bytes) -> BaseModel:
        try:  # unlike json.loads, this refuses NaN, lone surrogates and endless nesting
            fields = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The request body is not valid JSON: {error}.") from None
        if isinstance(fields, dict):
            record_of(self).note_model(fields.get("model"))
        try:
            return self.schema.model_validate(fields)
        except ValidationError as error:
            raise validation_error(error.errors(include_url=False, include_input=False)) from None


def check_json_counts(data: bytes) -> None:
    """Refuse JSON that has too many values, by counting its punctuation.

    The parser holds the GIL throughout, and its time and memory go by values, not bytes.
    """
    num_quotes = 0
    num_commas = 0
    num_containers = 0
    open_escape = b""  # a backslash at the end of one chunk escapes the first byte of the next
    for start in range(0, len(data), BYTES_COUNTED_AT_ONCE):
        chunk = open_escape + data[start : start + BYTES_COUNTED_AT_ONCE]
        # Without these two escapes, every quote opens or closes a string.
        chunk = chunk.replace(BACKSLASH + BACKSLASH, b"").replace(BACKSLASH + QUOTE, b"")
        open_escape = BACKSLASH if chunk.endswith(BACKSLASH) else b""

        parts = chunk.split(QUOTE)
        first_outside = num_quotes % 2  # 1 if the chunk starts inside a string
        outside_strings = b"".join(parts[first_outside::2])
        num_quotes += len(parts) - 1
        num_commas += outside_strings.count(b",")
        num_containers += outside_strings.count(b"[") + outside_strings.count(b"{")

        check_count(num_containers, MAX_JSON_CONTAINERS, "arrays and objects")
        check_count(num_quotes // 2, MAX_JSON_STRINGS, "strings")
        check_count(num_commas, MAX_JSON_VALUES, "values")


def check_count(count: int, limit: int, noun: str) -> None:
    if count > limit:
        raise ApiError(f"The request body's JSON has over {limit:,} {noun}.", code="request_too_large")
