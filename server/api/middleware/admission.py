"""Bound the requests in progress and their bodies, before any work is spent on them."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import ApiError, busy
from ..limits import MAX_BODY_BYTES, MAX_BODY_BYTES_IN_ALL


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, max_requests: int, client_timeout: float) -> None:
        self.app, self.max_requests, self.client_timeout = app, max_requests, client_timeout
        self.num_requests = self.num_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self.app(scope, receive, send)
        if self.num_requests >= self.max_requests:
            return await busy().response()(scope, receive, send)
        declared, size, more = int(Headers(scope=scope).get("content-length", 0)), 0, True
        deadline = asyncio.get_running_loop().time() + self.client_timeout

        async def receive_counted() -> Message:
            nonlocal size, more
            if not more:
                return await receive()
            self._check(declared)
            try:  # each 10 kB buys another second, so a slow link gets through and a stalled one does not
                async with asyncio.timeout_at(deadline + size / 10_000):
                    message = await receive()
            except TimeoutError:
                raise ApiError("The request body stopped arriving.", status=408) from None
            count, more = len(message.get("body", b"")), message.get("more_body", False)
            size, self.num_bytes = size + count, self.num_bytes + count
            self._check(size)
            return message

        self.num_requests += 1
        try:
            await self.app(scope, receive_counted, send)
        finally:
            self.num_requests, self.num_bytes = self.num_requests - 1, self.num_bytes - size

    def _check(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(
                f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", code="request_too_large", status=413
            )
        if self.num_bytes > MAX_BODY_BYTES_IN_ALL and size > 1 << 16:  # large requests must not shut out small ones
            raise busy()
