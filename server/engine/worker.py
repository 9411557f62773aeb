"""The engine's process. It lives for as long as the socket to the HTTP process is open."""

import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, zip_longest
from typing import NoReturn

from ...model.errors import StartupError
from ..ipc.messages import Abort, Channel, Load, Report, Tally
from ..logs import configure_logging
from .grammar import Constraint, GrammarCompiler, GrammarError, use_deep_stacks
from .loading import load_engines
from .protocol import Request, Update

# Tokens that come faster than a screen refreshes are sent together, but a first or last one never waits.
# Each send wakes the HTTP process and its clients, which on a CPU take their time from the kernels.
SEND_INTERVAL = 0.016
ADMISSION_SECONDS = 0.02  # between two steps, for taking in requests
Prepared = Future[Callable[[], Constraint]]


class Worker:
    def __init__(self, load: Load) -> None:
        configure_logging(load.log_format)
        use_deep_stacks()
        self.engines, self.loaded = map(list, zip(*load_engines(load), strict=True))
        self.grammars = {
            model: GrammarCompiler(source.folder, loaded.vocab_size)
            for model, (source, loaded) in enumerate(zip(load.sources, self.loaded, strict=True))
            if loaded.task == "generate"
        }
        self.used = [0.0] * len(self.engines)  # seconds of steps
        self.arriving: dict[int, tuple[Request, Prepared | None]] = {}
        self.updates: list[Update] = []
        self.sent_at, self.reported = 0.0, Tally()

    def run(self, channel: Channel) -> NoReturn:
        while True:
            for message in channel.receive(0 if self._busy() else 0.001 if self.arriving else None):
                self._handle(message)
            self._admit()
            self._step()
            if self._is_report_due():
                channel.send(self._report())

    def _busy(self) -> list[int]:
        return [model for model, engine in enumerate(self.engines) if engine.busy]

    def _admit(self) -> None:
        """Requests take turns, so that none waits for all the choices of a large one."""
        deadline = time.perf_counter() + ADMISSION_SECONDS
        groups: dict[int | None, list[tuple[Request, Prepared | None]]] = {}
        for request, grammar in self.arriving.values():
            if grammar is None or grammar.done():
                groups.setdefault(request.group, []).append((request, grammar))
        for request, grammar in filter(None, chain.from_iterable(zip_longest(*groups.values()))):
            del self.arriving[request.id]
            self._add(request, grammar)
            if time.perf_counter() > deadline:
                return

    def _step(self) -> None:
        """Models take turns with all the cores, or the whole card, and get equal time."""
        if busy := self._busy():
            model, started = min(busy, key=self.used.__getitem__), time.perf_counter()
            self.used = [max(seconds, self.used[model]) for seconds in self.used]  # idleness earns no credit
            self.updates += self.engines[model].step()
            self.used[model] += time.perf_counter() - started

    def _is_report_due(self) -> bool:
        if time.monotonic() - self.sent_at > (SEND_INTERVAL if self.updates else 1):
            return True
        return not (self._busy() or self.arriving) or any(each.prompt or each.finish for each in self.updates)

    def _report(self) -> Report:
        levels, totals = Tally(), Tally()
        for model, engine in enumerate(self.engines):
            scheduler, arriving = engine.scheduler, sum(each.model == model for each, _ in self.arriving.values())
            levels[model, "requests_running"] = len(scheduler.running)
            levels[model, "requests_waiting"] = len(engine.sequences) - len(scheduler.running) + arriving
            levels[model, "kv_blocks_used"] = scheduler.pool.num_held
            levels[model, "kv_blocks"] = scheduler.pool.num_blocks
            levels[model, "engines"] = 1
            totals[model, "preemptions"] = scheduler.num_preemptions
            totals[model, "draft_tokens"] = engine.num_drafted
            totals[model, "draft_tokens_accepted"] = engine.num_accepted
        report = Report(self.updates, levels, totals - self.reported)
        self.updates, self.reported, self.sent_at = [], totals, time.monotonic()
        return report

    def _handle(self, message: Abort | list[Request]) -> None:
        if isinstance(message, Abort):
            for request_id in message.ids:
                for engine in self.engines:
                    engine.abort(request_id)
                self.arriving.pop(request_id, None)
            return
        for request in message:
            grammar = None
            if request.grammar:
                grammar = self.grammars[request.model].prepare(request.grammar, request.fallback_grammar)
            self.arriving[request.id] = request, grammar

    def _add(self, request: Request, grammar: Prepared | None) -> None:
        try:
            self.engines[request.model].add(request, grammar.result()() if grammar else None)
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
