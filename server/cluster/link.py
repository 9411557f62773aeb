"""The ingress's side of the replicas: route each request, and replay it elsewhere if its replica dies.

A request's seed is fixed, so a replay repeats its tokens. Those that the client already has are checked and dropped.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from ...model.errors import StartupError
from ..engine.protocol import Request, Update
from ..ipc.link import EngineLink
from ..ipc.messages import Abort, Loaded, Report, Tally
from .replica import Opened
from .router import RecentPrefixes, choose_replica, prefix_hashes

log = logging.getLogger("redpoll.cluster")
CALL_TIMEOUT_SECONDS = 20
REOPEN_INTERVAL_SECONDS = 1
MAX_ATTEMPTS = 4  # so that a request which kills engines cannot go on killing them


@dataclass
class Job:
    """A request in progress, with what it takes to replay it."""

    request: Request
    delivered_tokens: list[int] = field(default_factory=list)
    num_attempts: int = 0
    num_updates: int = 0  # in this attempt


@dataclass(eq=False)
class Session:
    """One life of one replica."""

    handle: Any  # Serve's, on a Replica
    id: str
    prefixes: RecentPrefixes
    levels: Tally
    jobs: dict[int, Job] = field(default_factory=dict)  # by request id
    outbox: asyncio.Queue[Abort | list[Request]] = field(default_factory=asyncio.Queue)

    def start(self, job: Job) -> None:
        job.num_attempts += 1
        job.num_updates = 0
        self.jobs[job.request.id] = job
        # As a prediction, what was already delivered is recomputed many tokens a step.
        prediction = job.delivered_tokens + job.request.prediction
        self.outbox.put_nowait([replace(job.request, prediction=prediction)])

    def abort(self, ids: list[int]) -> None:
        """Requests that are not this replica's are ignored."""
        own_ids = [request_id for request_id in ids if request_id in self.jobs]
        for request_id in own_ids:
            del self.jobs[request_id]
        if own_ids:
            self.outbox.put_nowait(Abort(own_ids))


class ClusterLink(EngineLink):
    def __init__(self, handles: list[Any], step_timeout: float) -> None:
        super().__init__()
        self.handles = handles
        self.step_timeout = step_timeout
        self.sessions: list[Session] = []  # of the replicas that are up
        self.unrouted: dict[int, Job] = {}  # by request id, while no replica is up
        self.tasks: list[asyncio.Task[NoReturn]] = []  # the event loop holds them only weakly

    async def connect(self) -> None:
        sessions = await asyncio.gather(*map(self._open, self.handles))
        self.tasks = [asyncio.create_task(self._supervise(session)) for session in sessions]

    def is_healthy(self) -> bool:
        return bool(self.sessions)

    # Requests, on their way to the replicas

    def _send_requests(self, requests: list[Request]) -> None:
        self._route([Job(request) for request in requests])

    def _send_abort(self, ids: list[int]) -> None:
        for request_id in ids:
            self.unrouted.pop(request_id, None)
        for session in self.sessions:
            session.abort(ids)

    def _route(self, jobs: list[Job]) -> None:
        if not self.sessions:
            self.unrouted |= {job.request.id: job for job in jobs}
            asyncio.get_running_loop().call_later(self.step_timeout, self._fail_if_unrouted, jobs)
            return
        last_prompt = None
        for job in jobs:
            if job.request.prompt is not last_prompt:  # a prompt's choices stay together
                session = self._assign_session(job.request)
                last_prompt = job.request.prompt
            session.start(job)

    def _assign_session(self, request: Request) -> Session:
        hashes = prefix_hashes(request)
        index = choose_replica(
            matches=[session.prefixes.count_matching(hashes) for session in self.sessions],
            loads=[len(session.jobs) for session in self.sessions],
        )
        self.sessions[index].prefixes.add(hashes)
        return self.sessions[index]

    def _fail_if_unrouted(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.request.id in self.unrouted:
                self._fail(job)

    def _fail(self, job: Job) -> None:
        self._send_abort([job.request.id])
        self._deliver(Update(job.request.id, finish="error"))

    async def _keep_sending(self, session: Session) -> NoReturn:
        while True:  # one call at a time, because Serve does not keep calls in order
            messages = [await session.outbox.get()]
            while not session.outbox.empty():
                messages.append(session.outbox.get_nowait())
            await asyncio.wait_for(session.handle.send.remote(session.id, messages), CALL_TIMEOUT_SECONDS)

    # Reports, on their way back

    async def _keep_polling(self, session: Session) -> NoReturn:
        while True:
            reports = await asyncio.wait_for(session.handle.poll.remote(session.id), CALL_TIMEOUT_SECONDS)
            for report in reports:
                self._on_report(session, report)

    def _on_report(self, session: Session, report: Report) -> None:
        session.levels = report.levels
        self._sum_levels()
        self.totals.update(report.counts)
        for update in report.updates:
            if job := session.jobs.get(update.id):
                self._on_update(session, job, update)

    def _on_update(self, session: Session, job: Job, update: Update) -> None:
        index = job.num_updates
        job.num_updates += 1
        if index < len(job.delivered_tokens):
            # A replay on unlike hardware may differ, and two texts must never be spliced.
            if update.token != job.delivered_tokens[index]:
                self._fail(job)
            return
        if update.token is not None:
            job.delivered_tokens.append(update.token)
        if update.finish:
            del session.jobs[update.id]
        self._deliver(update)

    def _sum_levels(self) -> None:
        self.levels = sum((session.levels for session in self.sessions), Counter())

    # Replicas, as they come and go

    async def _supervise(self, session: Session) -> NoReturn:
        """Exchange messages with a replica until it is lost, and then with each one that replaces it."""
        while True:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._keep_sending(session))
                    tasks.create_task(self._keep_polling(session))
            except* Exception:
                log.warning("a replica was lost, with %d choices in progress", len(session.jobs))
            self._close(session)
            session = await self._reopen(session.handle)
            waiting_jobs = list(self.unrouted.values())
            self.unrouted.clear()
            self._route(waiting_jobs)

    async def _open(self, handle: Any) -> Session:
        opened: Opened | StartupError = await asyncio.wait_for(handle.open.remote(), CALL_TIMEOUT_SECONDS)
        if isinstance(opened, StartupError):
            raise opened
        self.loaded = with_shorter_contexts(opened.loaded, self.loaded) if self.sessions else opened.loaded
        cache_tokens = sum(model.capacity.num_blocks * model.capacity.block_size for model in opened.loaded)
        levels = Tally({(model, "engines"): 1 for model in range(len(opened.loaded))})  # until its first Report
        session = Session(handle=handle, id=opened.session_id, prefixes=RecentPrefixes(cache_tokens), levels=levels)
        self.sessions.append(session)
        self._sum_levels()
        return session

    async def _reopen(self, handle: Any) -> Session:
        while True:
            try:
                return await self._open(handle)
            except Exception:  # Serve is still replacing it
                await asyncio.sleep(REOPEN_INTERVAL_SECONDS)

    def _close(self, session: Session) -> None:
        """Replay a lost replica's requests on the others."""
        self.sessions.remove(session)
        self._sum_levels()
        to_replay = []
        for job in session.jobs.values():
            if job.num_attempts < MAX_ATTEMPTS:
                to_replay.append(job)
            else:
                self._fail(job)
        self._route(to_replay)


def with_shorter_contexts(first: list[Loaded], second: list[Loaded]) -> list[Loaded]:
    """Each replica's contexts may have shrunk to fit its own memory, and a request must fit on any."""
    return [min(pair, key=lambda model: model.capacity.max_context) for pair in zip(first, second, strict=True)]
