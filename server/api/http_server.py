"""uvicorn, with limits on a connection, and with a drain that ends in an error event."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..ipc.link import EngineLink
from .limits import MAX_HEADER_BYTES

KEEP_ALIVE = 75  # longer than clients keep theirs, so that none writes to a closing connection


class BoundedProtocol(HttpToolsProtocol):
    """With httptools, uvicorn would take headers of any size, for any length of time."""

    header_bytes: int | None = 0  # None while a body is being read
    header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.header_bytes is not None:
            self.header_bytes += len(data)
        super().data_received(data)
        if (self.header_bytes or 0) > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self.header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.header_bytes = 0
        super().on_message_complete()

    def _expect_headers(self) -> None:
        self.header_timer = self.header_timer or self.loop.call_later(KEEP_ALIVE, self.transport.close)

    def _stop_timer(self) -> None:
        if self.header_timer:
            self.header_timer.cancel()
            self.header_timer = None


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, engines: list[EngineLink], drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            date_header=False,  # keeping it current would wake an idle server
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=int(drain_seconds) + 3,
        )
        super().__init__(config)
        self.engines, self.drain_seconds, self.stopping = engines, drain_seconds, asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        yield

    async def main_loop(self) -> None:
        """Wait for a signal or a lost engine. uvicorn then stops accepting, and waits for the open requests."""
        events = [self.stopping, *(engine.lost for engine in self.engines)]
        await asyncio.wait([asyncio.create_task(event.wait()) for event in events], return_when=asyncio.FIRST_COMPLETED)
        asyncio.get_running_loop().call_later(self.drain_seconds, self._end_requests)

    def _on_signal(self) -> None:
        if self.stopping.is_set():
            self._end_requests()
        self.stopping.set()

    def _end_requests(self) -> None:
        for engine in self.engines:
            engine.end_all("shutdown")


def drop_stalled_clients(listener: socket.socket, seconds: float) -> None:
    """Linux then resets a connection whose client has stopped reading, which aborts its work like any disconnect."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))
