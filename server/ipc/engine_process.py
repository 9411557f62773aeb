"""The handle on one engine process."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

from ...model.errors import StartupError
from ..engine.protocol import Request
from .link import EngineLink
from .messages import Abort, Channel, Load, Loaded, Report, frame, unframe

# The libraries' own threads would spin while they wait, which on a busy host starves the one that has work.
QUIET_POOLS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


class EngineClient(EngineLink, asyncio.Protocol):
    def __init__(self, step_timeout: float) -> None:
        """Start the engine's process, which takes a while over its imports."""
        super().__init__()
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "redpoll.server.engine.worker", str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=QUIET_POOLS | dict(os.environ)
            )
        self.channel = Channel(ours)
        self.step_timeout = step_timeout
        self.silent_since: float | None = None  # while it owes us a Report
        self.watchdog: asyncio.TimerHandle | None = None

    def load(self, load: Load) -> None:
        """It blocks until the models are ready."""
        try:
            self.channel.send(load)
            message: list[Loaded] | StartupError = self.channel.receive(None)[0]
        except ConnectionError:
            status = self.process.wait()
            cause = "was killed, most likely for lack of memory" if status == -9 else f"exited with status {status}"
            raise StartupError(f"the engine {cause} while it loaded the model") from None
        if isinstance(message, StartupError):
            raise message
        self.loaded = message

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_unix_connection(lambda: self, sock=self.channel.connection)
        self._send_abort([])  # for a first Report

    def close(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)

    def is_healthy(self) -> bool:
        """An idle engine is asked for a Report, so that the next check notices if it hangs."""
        if self.lost.is_set():
            return False
        if self.silent_since is None:
            self._send_abort([])
            return True
        return time.monotonic() - self.silent_since < self.step_timeout / 2

    def data_received(self, data: bytes) -> None:
        self.channel.buffer += data
        for report in unframe(self.channel.buffer):
            self.receive(report)
        self.silent_since = time.monotonic() if self.listeners else None

    def receive(self, report: Report) -> None:
        self.levels = report.levels
        self.totals.update(report.counts)
        for update in report.updates:
            self._deliver(update)

    def connection_lost(self, exc: Exception | None) -> None:
        self.why_lost = self.why_lost or "the engine's process ended unexpectedly"
        self.lost.set()
        self.end_all("error")

    def _send_requests(self, requests: list[Request]) -> None:
        self._send(requests)

    def _send_abort(self, ids: list[int]) -> None:
        self._send(Abort(ids))

    def _send(self, message: object) -> None:
        self.transport.write(frame(message))
        self.silent_since = self.silent_since or time.monotonic()
        if not self.watchdog:
            self._watch()

    def _watch(self) -> None:
        self.watchdog = None
        if self.silent_since is None:
            return
        if (left := self.silent_since + self.step_timeout - time.monotonic()) > 0:
            self.watchdog = asyncio.get_running_loop().call_later(left, self._watch)
            return
        self.why_lost = f"the engine made no progress for {self.step_timeout:g} s (see --step-timeout)"
        self.process.kill()
        self.transport.abort()  # a process stuck in a driver may not die
