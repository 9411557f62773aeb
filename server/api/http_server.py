"""uvicorn, with limits on each connection, and a shutdown that tells unfinished requests why they ended."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..ipc.link import EngineLink
from .limits import MAX_HEADER_BYTES

KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none writes to a closing connection
SHUTDOWN_GRACE_SECONDS = 3  # after the drain, for sending errors to the requests that it cut off


class BoundedProtocol(HttpToolsProtocol):
    """Limits the size of a request's headers and the wait for them. With httptools, uvicorn limits neither."""

    header_bytes: int | None = 0  # None while a body is being read
    header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.header_bytes is not None:
            self.header_bytes += len(data)
        super().data_received(data)
        is_too_large = self.header_bytes is not None and self.header_bytes > MAX_HEADER_BYTES
        if is_too_large and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._stop_header_timer()
        self.header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.header_bytes = 0
        super().on_message_complete()

    def _start_header_timer(self) -> None:
        if self.header_timer is None:
            self.header_timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self.header_timer:
            self.header_timer.cancel()
            self.header_timer = None


class HttpServer(uvicorn.Server):
    """After a signal, open requests get `drain_seconds` to finish. A second signal ends them at once."""

    def __init__(self, app: FastAPI, engines: list[EngineLink], drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            date_header=False,  # keeping it current would wake an idle server
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain_seconds) + SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(config)
        self.engines = engines
        self.drain_seconds = drain_seconds
        self.stopping = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, self._on_signal)
        yield

    async def main_loop(self) -> None:
        """Wait for a signal or a lost engine. uvicorn then stops accepting, and waits for the open requests."""
        events = [self.stopping, *(engine.lost for engine in self.engines)]
        waiters = [asyncio.create_task(event.wait()) for event in events]
        await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
        asyncio.get_running_loop().call_later(self.drain_seconds, self._end_requests)

    def _on_signal(self) -> None:
        if self.stopping.is_set():
            self._end_requests()
        self.stopping.set()

    def _end_requests(self) -> None:
        for engine in self.engines:
            engine.end_all("shutdown")
