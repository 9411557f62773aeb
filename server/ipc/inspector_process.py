"""The handle on the process that answers /v1/inspect, which needs torch and must not slow the engine."""

import asyncio
import os

from .child_process import ChildProcess
from .messages import Inspect, Inspected

IDLE_SECONDS = 120
LOWEST_PRIORITY = 19


class InspectionError(Exception):
    """The process ended before it answered."""


class InspectorProcess:
    """The process starts when it is needed, takes one question at a time, and is ended when it has been idle."""

    def __init__(self) -> None:
        self.child: ChildProcess | None = None
        self.answers: asyncio.Queue[Inspected | None] = asyncio.Queue()  # None says that the process has ended
        self.idle_timer: asyncio.TimerHandle | None = None
        self.lock = asyncio.Lock()
        self.num_pending = 0  # questions, with the one that is being answered

    async def ask(self, question: Inspect) -> Inspected:
        self.num_pending += 1
        try:
            async with self.lock:
                return await self._exchange(question)
        finally:
            self.num_pending -= 1

    async def _exchange(self, question: Inspect) -> Inspected:
        if self.idle_timer:
            self.idle_timer.cancel()
        answer = None
        try:
            child = await self._running_child()
            child.send(question)
            answer = await self.answers.get()
        finally:
            if answer is None:  # it died, or its client left and the answer would go to the next one
                self._stop()
        if answer is None:
            raise InspectionError
        self.idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._stop)
        return answer

    async def _running_child(self) -> ChildProcess:
        if self.child and not self.child.has_exited:
            return self.child
        self.child = ChildProcess("redpoll.server.inspector.worker")
        os.setpriority(os.PRIO_PROCESS, self.child.process.pid, LOWEST_PRIORITY)  # streams come first

        # A queue of its own, so that late news of the last process is not taken for this one's.
        answers = self.answers = asyncio.Queue()

        def on_messages(messages: list[Inspected]) -> None:
            for message in messages:
                answers.put_nowait(message)

        await self.child.connect(on_messages, on_lost=lambda: answers.put_nowait(None))
        return self.child

    def _stop(self) -> None:
        if self.child:
            self.child.kill()
            self.child = None
