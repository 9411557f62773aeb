"""The ingress's side of the replicas: route each request, and replay it elsewhere if its replica dies."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ...model.errors import StartupError
from ..engine.protocol import Request, Update
from ..ipc.link import EngineLink
from ..ipc.messages import Abort, Report, Tally
from .router import PrefixMemory, choose, fingerprints

log = logging.getLogger("redpoll.cluster")
CALL_SECONDS = 20
MOST_TRIES = 4  # so that a request which kills engines cannot go on killing them


@dataclass
class Flight:
    """Its seed is fixed, so a replay repeats its tokens."""

    request: Request
    sent: list[int] = field(default_factory=list)
    num_heard: int = 0  # from the present replica
    num_tries: int = 0


@dataclass(eq=False)
class Session:
    """One life of one replica."""

    handle: Any
    name: str
    memory: PrefixMemory
    flights: dict[int, Flight] = field(default_factory=dict)
    outbox: asyncio.Queue[Abort | list[Request]] = field(default_factory=asyncio.Queue)
    levels: Tally = field(default_factory=Counter)


class ClusterLink(EngineLink):
    def __init__(self, handles: list[Any], step_timeout: float) -> None:
        super().__init__()
        self.handles, self.step_timeout = handles, step_timeout
        self.sessions: list[Session] = []
        self.stranded: dict[int, Flight] = {}  # while no replica is up

    async def connect(self) -> None:
        sessions = await asyncio.gather(*map(self._open, self.handles))
        self.tasks = [asyncio.create_task(self._keep_up(session)) for session in sessions]

    def is_healthy(self) -> bool:
        return bool(self.sessions)

    def _send_requests(self, requests: list[Request]) -> None:
        self._route([Flight(request) for request in requests])

    def _send_abort(self, ids: list[int]) -> None:
        for each in ids:
            self.stranded.pop(each, None)
        for session in self.sessions:
            if there := [each for each in ids if session.flights.pop(each, None)]:
                session.outbox.put_nowait(Abort(there))

    def _route(self, flights: list[Flight]) -> None:
        if not self.sessions:
            self.stranded |= {flight.request.id: flight for flight in flights}
            asyncio.get_running_loop().call_later(self.step_timeout, self._give_up, flights)
            return
        prompt = None
        for flight in flights:
            if flight.request.prompt is not prompt:  # a prompt's choices stay together
                prompt, prints = flight.request.prompt, fingerprints(flight.request)
                held = [each.memory.count(prints) for each in self.sessions]
                session = self.sessions[choose(held, [len(each.flights) for each in self.sessions])]
                session.memory.note(prints)
            flight.num_heard, flight.num_tries = 0, flight.num_tries + 1
            session.flights[flight.request.id] = flight
            # As a prediction, what was already sent is recomputed many tokens a step.
            session.outbox.put_nowait([replace(flight.request, prediction=flight.sent + flight.request.prediction)])

    def _give_up(self, flights: list[Flight]) -> None:
        for flight in flights:
            if flight.request.id in self.stranded:
                self._fail(flight)

    def _fail(self, flight: Flight) -> None:
        self._send_abort([flight.request.id])
        self._deliver(Update(flight.request.id, None, None, "error", None))

    async def _open(self, handle: Any) -> Session:
        if isinstance(answer := await asyncio.wait_for(handle.open.remote(), CALL_SECONDS), StartupError):
            raise answer
        name, loaded = answer
        # Each replica's context may have shrunk to its own memory, and a request must fit on any.
        pairs = zip(loaded, self.loaded if self.sessions else loaded, strict=True)
        self.loaded = [min(pair, key=lambda each: each.capacity.max_context) for pair in pairs]
        cache_tokens = sum(each.capacity.num_blocks * each.capacity.block_size for each in loaded)
        self.sessions.append(Session(handle, name, PrefixMemory(cache_tokens)))
        self.sessions[-1].levels.update((model, "engines") for model in range(len(self.loaded)))
        self._sum_levels()
        return self.sessions[-1]

    async def _keep_up(self, session: Session) -> None:
        while True:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._write(session))
                    group.create_task(self._read(session))
            except* Exception:
                log.warning("a replica was lost, with %d choices in progress", len(session.flights))
            self.sessions.remove(session)
            self._sum_levels()
            for flight in session.flights.values():
                if flight.num_tries == MOST_TRIES:
                    self._fail(flight)
            self._route([flight for flight in session.flights.values() if flight.num_tries < MOST_TRIES])
            session = await self._reopen(session.handle)
            stranded, self.stranded = self.stranded, {}
            self._route(list(stranded.values()))

    async def _reopen(self, handle: Any) -> Session:
        while True:
            try:
                return await self._open(handle)
            except Exception:  # Serve is still replacing it
                await asyncio.sleep(1)

    async def _write(self, session: Session) -> None:
        while True:  # one call at a time, because Serve does not keep calls in order
            messages = [await session.outbox.get()]
            messages += [session.outbox.get_nowait() for _ in range(session.outbox.qsize())]
            await asyncio.wait_for(session.handle.send.remote(session.name, messages), CALL_SECONDS)

    async def _read(self, session: Session) -> None:
        while True:
            for report in await asyncio.wait_for(session.handle.poll.remote(session.name), CALL_SECONDS):
                self._receive(session, report)

    def _receive(self, session: Session, report: Report) -> None:
        session.levels = report.levels
        self._sum_levels()
        self.totals.update(report.counts)
        for update in report.updates:
            if not (flight := session.flights.get(update.id)):
                continue
            flight.num_heard += 1
            if flight.num_heard > len(flight.sent):
                flight.sent += [] if update.token is None else [update.token]
                if update.finish:
                    del session.flights[update.id]
                self._deliver(update)
            elif update.token != flight.sent[flight.num_heard - 1]:  # unlike hardware: never splice two texts
                self._fail(flight)

    def _sum_levels(self) -> None:
        self.levels = sum((session.levels for session in self.sessions), Counter())
