"""The engine's process. It takes requests from the HTTP process, steps each model's engine, and reports back."""

import gc
import logging
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, zip_longest
from typing import NamedTuple, NoReturn

from ...model.backends.driver import require_cuda
from ...model.errors import StartupError
from ...model.tokenizer.tokenizer import Tokenizer
from ..ipc.child_process import run_as_child
from ..ipc.framing import Channel
from ..ipc.messages import Abort, Load, Loaded, Report, RequireCuda, Tally
from ..logs import configure_logging
from .budget import BudgetConstraint
from .constraint import Constraint
from .engine import Engine
from .grammar import CompiledGrammar, GrammarCompiler, use_deep_stacks
from .grammar_constraint import GrammarError
from .loading import load_engines
from .protocol import Request, Update

# Tokens that come faster than a screen refreshes are sent together, but a first or last one never waits.
# Each send wakes the HTTP process and its clients, which on a CPU take their time from the kernels.
SEND_INTERVAL_SECONDS = 0.016
HEARTBEAT_SECONDS = 1  # between Reports with no updates, which show that a busy engine has not hung
ADMISSION_SECONDS = 0.02  # between two steps, for taking in requests
GRAMMAR_POLL_SECONDS = 0.001  # how often an otherwise idle worker looks whether a grammar has compiled


class Arrival(NamedTuple):
    """A request that has not yet been given to its engine."""

    request: Request
    grammar: Future[CompiledGrammar] | None


class Worker:
    """Its lists are indexed by model, as `Request.model` is."""

    def __init__(self, load: Load) -> None:
        self.engines: list[Engine] = []
        self.loaded: list[Loaded] = []
        self.compilers: dict[int, GrammarCompiler] = {}  # for the models that generate
        # The tokenizers are read meanwhile. Loading weights leaves the interpreter free for most of its time.
        tokenizers = ThreadPoolExecutor(1).map(Tokenizer, [source.folder for source in load.sources])
        for model, ((engine, loaded), tokenizer) in enumerate(zip(load_engines(load), tokenizers, strict=True)):
            self.engines.append(engine)
            self.loaded.append(loaded)
            if loaded.task == "generate":
                self.compilers[model] = GrammarCompiler(tokenizer, loaded.vocab_size)
        self.seconds_used = [0.0] * len(self.engines)
        self.arrivals: dict[int, Arrival] = {}  # by request id
        self.unsent_updates: list[Update] = []
        self.reported_at = 0.0
        self.reported_totals = Tally()

    def run(self, channel: Channel) -> NoReturn:
        while True:
            for message in channel.receive(timeout=self._seconds_to_wait()):
                if isinstance(message, Abort):
                    self._abort(message.ids)
                else:
                    self._receive(message)
            if self.arrivals:
                self._admit()
            self._step()
            if self._is_report_due():
                channel.send(self._take_report())

    def _seconds_to_wait(self) -> float | None:
        if self._busy_models():
            return 0
        return GRAMMAR_POLL_SECONDS if self.arrivals else None

    def _busy_models(self) -> list[int]:
        return [model for model, engine in enumerate(self.engines) if engine.busy]

    def _abort(self, ids: list[int]) -> None:
        for request_id in ids:
            self.arrivals.pop(request_id, None)
            for engine in self.engines:
                engine.abort(request_id)

    def _receive(self, requests: list[Request]) -> None:
        for request in requests:
            grammar = None
            if request.grammar:
                grammar = self.compilers[request.model].compile(request.grammar, request.fallback_grammar)
            self.arrivals[request.id] = Arrival(request, grammar)

    def _admit(self) -> None:
        """Give the engines as many arrivals as there is time for."""
        deadline = time.perf_counter() + ADMISSION_SECONDS
        for arrival in self._ready_arrivals():
            del self.arrivals[arrival.request.id]
            self._add_to_engine(arrival)
            if time.perf_counter() > deadline:
                return

    def _ready_arrivals(self) -> list[Arrival]:
        """One from each group in turn, so that no API request waits for all the choices of a large one."""
        groups: defaultdict[int | None, list[Arrival]] = defaultdict(list)
        for arrival in self.arrivals.values():
            if arrival.grammar is None or arrival.grammar.done():
                groups[arrival.request.group].append(arrival)
        rounds = zip_longest(*groups.values())
        return [arrival for arrival in chain.from_iterable(rounds) if arrival is not None]

    def _constraint_for(self, arrival: Arrival) -> Constraint | None:
        if arrival.grammar is None:
            return None
        grammar = arrival.grammar.result().start()
        budget = arrival.request.reasoning_budget
        if budget is None:
            return grammar
        return BudgetConstraint(grammar, budget, self.compilers[arrival.request.model].token_bytes)

    def _add_to_engine(self, arrival: Arrival) -> None:
        request = arrival.request
        try:
            self.engines[request.model].add(request, self._constraint_for(arrival))
        except GrammarError:
            self.unsent_updates.append(Update(request.id, finish="bad_grammar"))
        except Exception as error:
            logging.error("the engine refused a request: %s", type(error).__name__)  # its message could quote the text
            self.unsent_updates.append(Update(request.id, finish="error"))

    def _step(self) -> None:
        """Models take turns with all the cores, or the whole card, and get equal time."""
        busy_models = self._busy_models()
        if not busy_models:
            return
        model = min(busy_models, key=self.seconds_used.__getitem__)
        # An idle model earns no credit, with which it could later shut the others out.
        least_used = self.seconds_used[model]
        self.seconds_used = [max(seconds, least_used) for seconds in self.seconds_used]

        started = time.perf_counter()
        self.unsent_updates += self.engines[model].step()
        self.seconds_used[model] += time.perf_counter() - started

    def _is_report_due(self) -> bool:
        interval = SEND_INTERVAL_SECONDS if self.unsent_updates else HEARTBEAT_SECONDS
        if time.monotonic() - self.reported_at > interval:
            return True
        if not self._busy_models() and not self.arrivals:
            return True
        return any(update.prompt or update.finish for update in self.unsent_updates)  # a first or a last token

    def _take_report(self) -> Report:
        totals = self._totals()
        report = Report(updates=self.unsent_updates, levels=self._levels(), counts=totals - self.reported_totals)
        self.unsent_updates = []
        self.reported_totals = totals
        self.reported_at = time.monotonic()
        return report

    def _levels(self) -> Tally:
        levels = Tally()
        for model, engine in enumerate(self.engines):
            num_running = len(engine.scheduler.running)
            levels[model, "requests_running"] = num_running
            levels[model, "requests_waiting"] = len(engine.sequences) - num_running
            for name, level in engine.scheduler.pool.levels().items():
                levels[model, name] = level
            levels[model, "engines"] = 1
        for arrival in self.arrivals.values():
            levels[arrival.request.model, "requests_waiting"] += 1
        return levels

    def _totals(self) -> Tally:
        totals = Tally()
        for model, engine in enumerate(self.engines):
            totals[model, "preemptions"] = engine.scheduler.num_preemptions
            totals[model, "draft_tokens"] = engine.num_drafted
            totals[model, "draft_tokens_accepted"] = engine.num_accepted
        return totals


def receive_load(channel: Channel) -> Load:
    message: RequireCuda | Load = channel.receive()[0]
    if isinstance(message, Load):
        return message
    require_cuda()
    channel.send(None)
    return receive_load(channel)


def main(channel: Channel) -> None:
    gc.freeze()  # or each full collection while the models load would walk all of torch's objects
    try:
        load = receive_load(channel)
        configure_logging(load.log_format)
        use_deep_stacks()
        worker = Worker(load)
    except StartupError as error:
        channel.send(error)
        return
    channel.send(worker.loaded)
    gc.freeze()  # a full collection of torch's and numba's objects would stall every stream
    worker.run(channel)


if __name__ == "__main__":
    run_as_child(main)
