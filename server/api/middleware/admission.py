"""Bound the requests in progress and their bodies, before any work is spent on them."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..error_handlers import ErrorResponse
from ..errors import ApiError, busy
from ..limits import KIB, MAX_BODY_BYTES, MAX_BODY_BYTES_IN_ALL, MIB

ALWAYS_ADMITTED_BYTES = 64 * KIB  # so that large bodies cannot shut out small ones
SLOWEST_BYTES_PER_SECOND = 10_000  # what arrives extends the deadline: a slow link gets through, a stalled one does not


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, max_requests: int, client_timeout: float) -> None:
        self.app = app
        self.max_requests = max_requests
        self.client_timeout = client_timeout
        self.num_requests = 0  # POSTs in progress
        self.num_body_bytes = 0  # that those have sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
        elif self.num_requests >= self.max_requests:
            await ErrorResponse(busy())(scope, receive, send)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run a request, and count its body as the route reads it."""
        declared_size = int(Headers(scope=scope).get("content-length", 0))
        deadline = asyncio.get_running_loop().time() + self.client_timeout
        received_size = 0
        has_more_body = True

        async def receive_counted() -> Message:
            nonlocal received_size, has_more_body
            if not has_more_body:  # the route is now listening for a disconnect, which has no deadline
                return await receive()
            self._check_size(declared_size)
            message = await receive_by(deadline + received_size / SLOWEST_BYTES_PER_SECOND, receive)
            has_more_body = message.get("more_body", False)
            chunk_size = len(message.get("body", b""))
            received_size += chunk_size
            self.num_body_bytes += chunk_size
            self._check_size(received_size)
            return message

        self.num_requests += 1
        try:
            await self.app(scope, receive_counted, send)
        finally:
            self.num_requests -= 1
            self.num_body_bytes -= received_size

    def _check_size(self, body_size: int) -> None:
        if body_size > MAX_BODY_BYTES:
            message = f"The request body is over {MAX_BODY_BYTES // MIB} MiB."
            raise ApiError(message, code="request_too_large", status=413)
        if body_size > ALWAYS_ADMITTED_BYTES and self.num_body_bytes > MAX_BODY_BYTES_IN_ALL:
            raise busy()


async def receive_by(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        raise ApiError("The request body stopped arriving.", status=408) from None
