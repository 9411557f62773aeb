"""The engine's process. It lives for as long as the socket to the HTTP process is open."""

import gc
import logging
import os
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from redpoll.model.architectures import build_program
from redpoll.model.backends import choose_backend, create_backend
from redpoll.model.batch import Backend
from redpoll.model.checkpoint import Checkpoint
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.model.program import Program
from redpoll.server.channel import Abort, Channel, Load, Loaded, Report
from redpoll.server.engine.engine import Engine
from redpoll.server.engine.grammar import Constraint, GrammarCompiler, GrammarError
from redpoll.server.engine.protocol import Request, Update
from redpoll.server.logs import configure_logging

# Tokens that come faster than a screen refreshes are sent together, but a first or last one never waits.
# Each send wakes the HTTP process and its clients, which on a CPU take their time from the kernels.
SEND_INTERVAL = 0.016


def load_draft(folder: Path, served: Program, options: BackendOptions) -> Backend:
    """It is loaded first, with a small cache, so that the served model can take the rest of the memory."""
    program = build_program(Checkpoint(folder))
    if program.vocab_size != served.vocab_size:
        raise StartupError(f"the draft model has {program.vocab_size} tokens, but the served one {served.vocab_size}")
    context = min(program.max_positions, options.max_context or served.max_positions, 8192)
    return create_backend(program, replace(options, max_context=context, cache_tokens=4 * context))


class Worker:
    def __init__(self, load: Load) -> None:
        configure_logging(load.log_format)
        program = build_program(Checkpoint(load.folder))
        draft = load_draft(load.draft_folder, program, load.options) if load.draft_folder else None
        self.engine = Engine(create_backend(program, load.options), program.vocab_size, load.speculate, draft)
        self.loaded = Loaded(choose_backend(load.options.backend), program.vocab_size, self.engine.backend.capacity)
        self.grammars = GrammarCompiler(load.folder, program.vocab_size)
        self.threads = ThreadPoolExecutor(2)
        self.compiling: dict[int, tuple[Request, Future[Constraint]]] = {}
        self.updates: list[Update] = []
        self.sent_at, self.reported = 0.0, Counter[str]()

    def run(self, channel: Channel) -> NoReturn:
        while True:
            for message in channel.receive(0 if self.engine.busy else 0.001 if self.compiling else None):
                self._handle(message)
            for request, compiled in [each for each in self.compiling.values() if each[1].done()]:
                del self.compiling[request.id]
                self._add(request, compiled)
            self.updates += self.engine.step()
            if self._is_report_due():
                channel.send(self._report())

    def _is_report_due(self) -> bool:
        if time.monotonic() - self.sent_at > (SEND_INTERVAL if self.updates else 1):
            return True
        return not (self.engine.busy or self.compiling) or any(each.prompt or each.finish for each in self.updates)

    def _report(self) -> Report:
        engine, scheduler = self.engine, self.engine.scheduler
        levels = Counter(
            requests_running=len(scheduler.running),
            requests_waiting=len(engine.sequences) - len(scheduler.running) + len(self.compiling),
            kv_blocks_used=scheduler.pool.num_held,
            kv_blocks=scheduler.pool.num_blocks,
            engines=1,
        )
        totals = Counter(
            preemptions=scheduler.num_preemptions,
            draft_tokens=engine.num_drafted,
            draft_tokens_accepted=engine.num_accepted,
        )
        report = Report(self.updates, levels, totals - self.reported)
        self.updates, self.reported, self.sent_at = [], totals, time.monotonic()
        return report

    def _handle(self, message: Abort | list[Request]) -> None:
        if isinstance(message, Abort):
            for request_id in message.ids:
                self.engine.abort(request_id)
                if request_id in self.compiling:
                    self.compiling.pop(request_id)[1].cancel()
            return
        for request in message:
            if request.grammar:
                self.compiling[request.id] = request, self.threads.submit(self.grammars.start, request.grammar)
            else:
                self._add(request, None)

    def _add(self, request: Request, compiled: Future[Constraint] | None) -> None:
        try:
            self.engine.add(request, compiled.result() if compiled else None)
        except GrammarError:
            self.updates.append(Update(request.id, None, None, "bad_grammar", None))
        except Exception as error:  # its message could quote the request
            logging.error("the engine refused a request: %s", type(error).__name__)
            self.updates.append(Update(request.id, None, None, "error", None))


def main(channel: Channel) -> None:
    try:
        worker = Worker(channel.receive(None)[0])
    except StartupError as error:
        channel.send(error)
        return
    channel.send(worker.loaded)
    gc.freeze()  # a full collection of torch's and numba's objects would stall every stream
    worker.run(channel)


if __name__ == "__main__":
    # A signal to the whole group is the HTTP process's to handle: it may want to finish its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ConnectionError):
        main(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
