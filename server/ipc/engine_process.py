"""The handle on one engine process: it starts it, relays requests and updates, and kills it if it hangs."""

import asyncio
import signal
import time
from typing import Any

from ...model.errors import StartupError
from ..engine.protocol import Request
from .child_process import ChildProcess
from .link import EngineLink
from .messages import Abort, Load, Report, RequireCuda

# The libraries' own threads would spin while they wait, which on a busy host starves the one that has work.
QUIET_THREAD_POOLS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


class EngineProcess(EngineLink):
    """Call `load`, then `connect`, and at the end `close`."""

    def __init__(self, step_timeout: float) -> None:
        """The process starts at once, because its imports take a while."""
        super().__init__()
        self.child = ChildProcess("redpoll.server.engine.worker", default_environment=QUIET_THREAD_POOLS)
        self.step_timeout = step_timeout
        self.silent_since: float | None = None  # None unless the engine owes us a Report
        self.watchdog: asyncio.TimerHandle | None = None

    def require_cuda(self) -> None:
        """Block until CUDA has started. Call it before `load`, so that a missing driver costs no download."""
        self._ask(RequireCuda(), activity="started CUDA")

    def load(self, load: Load) -> None:
        """Block until the models are ready."""
        self.loaded = self._ask(load, activity="loaded the model")

    async def connect(self) -> None:
        await self.child.connect(on_messages=self._on_reports, on_lost=self._on_lost)
        self._ask_for_report()

    def close(self) -> None:
        self.child.kill_and_wait()

    def is_healthy(self) -> bool:
        if self.lost.is_set():
            return False
        if self.silent_since is None:
            self._ask_for_report()  # so that the next check notices if an idle engine has hung
            return True
        return time.monotonic() - self.silent_since < self.step_timeout / 2

    def _ask(self, message: RequireCuda | Load, activity: str) -> Any:
        try:
            self.child.channel.send(message)
            answer = self.child.channel.receive()[0]
        except ConnectionError:
            cause = describe_exit(self.child.process.wait())
            raise StartupError(f"the engine {cause} while it {activity}") from None
        if isinstance(answer, StartupError):
            raise answer
        return answer

    def _on_reports(self, reports: list[Report]) -> None:
        for report in reports:
            self.levels = report.levels
            self.totals.update(report.counts)
            for update in report.updates:
                self._deliver(update)
        self.silent_since = time.monotonic() if self.listeners else None

    def _on_lost(self) -> None:
        if not self.why_lost:
            self.why_lost = "the engine's process ended unexpectedly"
        self.lost.set()
        self.end_all("error")

    def _ask_for_report(self) -> None:
        """An idle engine answers any message with one."""
        self._send(Abort(ids=[]))

    def _send_requests(self, requests: list[Request]) -> None:
        self._send(requests)

    def _send_abort(self, ids: list[int]) -> None:
        self._send(Abort(ids))

    def _send(self, message: Abort | list[Request]) -> None:
        self.child.send(message)
        if self.silent_since is None:
            self.silent_since = time.monotonic()
        if self.watchdog is None:
            self._check_progress()

    def _check_progress(self) -> None:
        """Kill an engine that has been silent for too long, or else look again when it would have been."""
        self.watchdog = None
        if self.silent_since is None:
            return
        seconds_left = self.silent_since + self.step_timeout - time.monotonic()
        if seconds_left > 0:
            self.watchdog = asyncio.get_running_loop().call_later(seconds_left, self._check_progress)
        else:
            self.why_lost = f"the engine made no progress for {self.step_timeout:g} s (see --step-timeout)"
            self.child.kill()


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    return f"exited with status {status}"
