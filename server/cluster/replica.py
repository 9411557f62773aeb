"""One Ray Serve replica: an engine process, and a relay of its messages."""

import asyncio
import os
import secrets
from contextlib import suppress

from ...model.errors import StartupError
from ..engine.protocol import Request
from ..ipc.engine_process import EngineClient
from ..ipc.messages import Abort, Loaded, Report
from ..settings import Settings

POLL_SECONDS = 2


class Relay(EngineClient):
    def __init__(self, step_timeout: float) -> None:
        super().__init__(step_timeout)
        self.reports: list[Report] = []
        self.has_news = asyncio.Event()

    def receive(self, report: Report) -> None:
        super().receive(report)
        self.reports.append(report)
        self.has_news.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.has_news.set()


def keep_serve_on_loopback() -> None:
    """Serve is about to open a port for this replica on every interface, and has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class Replica:
    """A session names one life of one engine, so that the ingress cannot mistake a replacement for the original."""

    async def __init__(self, settings: Settings, home: str | None) -> None:  # type: ignore[misc]
        if home:  # a local Ray runs under another, but the models and kernels are in this one
            os.environ["HOME"] = home
            keep_serve_on_loopback()
        self.session = ""
        self.failure: StartupError | None = None  # reported by `open`: Serve would retry, and bury it in a traceback
        try:
            self.engine = Relay(settings.step_timeout)
            await asyncio.to_thread(lambda: self.engine.load(settings.load()))
            await self.engine.connect()
        except StartupError as error:
            self.failure = error

    async def check_health(self) -> None:
        if self.failure and self.session:
            raise self.failure
        if not self.failure and not self.engine.is_healthy() and self.engine.lost.is_set():
            raise RuntimeError(self.engine.why_lost)

    async def open(self) -> tuple[str, list[Loaded]] | StartupError:
        """Drop whatever an earlier session left."""
        self.session = secrets.token_hex(8)
        if self.failure:
            return self.failure
        self._check(self.session)
        self.engine.abort(list(self.engine.listeners))
        self.engine.reports.clear()
        return self.session, self.engine.loaded

    async def send(self, session: str, messages: list[Abort | list[Request]]) -> None:
        self._check(session)
        for message in messages:
            if isinstance(message, Abort):
                self.engine.abort(message.ids)
            else:
                self.engine.submit(message, lambda _: None)

    async def poll(self, session: str) -> list[Report]:
        self._check(session)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.engine.has_news.wait(), POLL_SECONDS)
        self._check(session)
        self.engine.has_news.clear()
        reports, self.engine.reports = self.engine.reports, []
        return reports

    def _check(self, session: str) -> None:
        if session != self.session or self.engine.lost.is_set():
            raise ConnectionError("this engine has been replaced")
