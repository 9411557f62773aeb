"""One Ray Serve replica: an engine process, and a relay of its messages to and from the ingress."""

import asyncio
import os
import secrets
from contextlib import suppress
from typing import NamedTuple

from ...model.errors import StartupError
from ..engine.protocol import Request
from ..ipc.engine_process import EngineProcess
from ..ipc.messages import Abort, Loaded, Report
from ..settings import Settings

POLL_SECONDS = 2  # the longest that a poll waits for a Report


class Opened(NamedTuple):
    session_id: str
    loaded: list[Loaded]


class RelayedEngine(EngineProcess):
    """It keeps the engine's Reports until the ingress fetches them."""

    def __init__(self, step_timeout: float) -> None:
        super().__init__(step_timeout)
        self.reports: list[Report] = []
        self.has_news = asyncio.Event()  # there are Reports, or the engine is lost

    def take_reports(self) -> list[Report]:
        reports = self.reports
        self.reports = []
        self.has_news.clear()
        return reports

    def _on_reports(self, reports: list[Report]) -> None:
        super()._on_reports(reports)
        if reports:
            self.reports += reports
            self.has_news.set()

    def _on_lost(self) -> None:
        super()._on_lost()
        self.has_news.set()


class Replica:
    """The ingress calls `open`, and then `send` and `poll` with the session id that it got.

    Serve replaces a dead replica behind the same handle. The id is how the ingress learns that its requests have gone.
    """

    async def __init__(self, settings: Settings, home: str | None) -> None:  # type: ignore[misc]
        """`home` is given on a local Ray, which runs under a temporary one that lacks the models and kernels."""
        if home:
            os.environ["HOME"] = home
            keep_serve_on_loopback()
        self.session_id = ""
        self.failure: StartupError | None = None  # reported by `open`: Serve would retry, and bury it in a traceback
        try:
            self.engine = RelayedEngine(settings.step_timeout)
            if settings.backend == "cuda":
                await asyncio.to_thread(self.engine.require_cuda)
            load = await asyncio.to_thread(settings.load)
            await asyncio.to_thread(self.engine.load, load)
            await self.engine.connect()
        except StartupError as error:
            self.failure = error

    async def check_health(self) -> None:
        """Serve calls this, and replaces the replica if it raises."""
        if self.failure:
            if self.session_id:  # not before `open` has told the ingress why
                raise self.failure
            return
        # The first call probes an idle engine. A slow one is left to its own watchdog.
        if not self.engine.is_healthy() and self.engine.lost.is_set():
            raise RuntimeError(self.engine.why_lost)

    async def open(self) -> Opened | StartupError:
        """Start a session, and drop whatever an earlier one left."""
        self.session_id = secrets.token_hex(8)
        if self.failure:
            return self.failure
        self._check_session(self.session_id)
        self.engine.abort(list(self.engine.listeners))
        self.engine.reports.clear()
        return Opened(self.session_id, self.engine.loaded)

    async def send(self, session_id: str, messages: list[Abort | list[Request]]) -> None:
        self._check_session(session_id)
        for message in messages:
            if isinstance(message, Abort):
                self.engine.abort(message.ids)
            else:
                self.engine.submit(message, listener=lambda _: None)  # the updates travel in whole Reports

    async def poll(self, session_id: str) -> list[Report]:
        self._check_session(session_id)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.engine.has_news.wait(), POLL_SECONDS)
        self._check_session(session_id)
        return self.engine.take_reports()

    def _check_session(self, session_id: str) -> None:
        if session_id != self.session_id or self.engine.lost.is_set():
            raise ConnectionError("this engine has been replaced")


def keep_serve_on_loopback() -> None:
    """Serve is about to open a port for this replica on every interface, and has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
