"""The loop: schedule a step, launch it, and turn a step's result into updates."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ...model.batch import Backend, Result
from .constraint import Constraint
from .cost import FEWEST_ROWS, StepCost
from .plan import Plan
from .protocol import Finish, PromptReport, Request, Score, Update
from .scheduler import Scheduler
from .sequence import Sequence
from .speculation.drafters import Drafter, RoughModel, SmallModel
from .speculation.speculator import Speculator

GRAMMAR_SECONDS = 0.03  # of work on masks in a step. The sequences that are left over sit the next step out


class Engine:
    def __init__(self, backend: Backend, vocab_size: int, speculate: bool = True, draft: Backend | None = None) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.scheduler = Scheduler(backend.capacity)
        self.cost = StepCost()
        model: Drafter | None = SmallModel(draft, vocab_size) if draft else None
        if not model and backend.capacity.has_rough_steps:
            model = RoughModel(backend, vocab_size, self.scheduler.pool)
        self.speculator = Speculator(backend.capacity, backend.overlaps, self.cost, model) if speculate else None
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: tuple[Plan, Callable[[], Result]] | None = None
        self.postponed: deque[Callable[[], list[Update]]] = deque()  # drawn tokens that a grammar has yet to see
        self.grammar_seconds = 0.0  # in this step
        self.num_drafted = self.num_accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.in_flight)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        if len(request.prompt) + request.max_tokens > self.backend.capacity.max_context:
            raise ValueError("past the context")  # a replica may come back with a shorter one
        self.sequences[request.id] = sequence = Sequence(request, self.vocab_size, constraint)
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.finished = True
            self.scheduler.remove(sequence)
            if self.speculator:
                self.speculator.forget(sequence)

    def step(self) -> list[Update]:
        """A step that only drafts has no updates. If steps overlap they are the previous step's, read meanwhile."""
        updates, self.grammar_seconds = [], 0.0
        while self.postponed and self.grammar_seconds < GRAMMAR_SECONDS:
            updates += self.postponed.popleft()()
        return updates + self._run_step()

    def _run_step(self) -> list[Update]:
        speculator, running, started = self.speculator, self.scheduler.running, time.perf_counter()
        drafting = speculator is not None and not self.postponed and speculator.is_worthwhile(len(running))
        launched = None
        if not (drafting and self.in_flight):
            drafts = speculator.propose(running, bool(self.scheduler.waiting)) if speculator and drafting else {}
            if drafts is None:
                return []
            started = time.perf_counter()
            plan = self.scheduler.schedule(drafts, None if drafts else self._row_limit())
            launched = (plan, self.backend.launch(plan.batch())) if plan.chunks else None
        is_timed = launched is not None
        if self.in_flight or (self.backend.overlaps and not drafting):
            launched, self.in_flight = self.in_flight, launched
        if not launched:
            return []
        plan, result = launched[0], launched[1]()
        if is_timed and not plan.encodes:
            self.cost.observe(len(plan.tokens), time.perf_counter() - started)
        return self._collect(plan, result)

    def _row_limit(self) -> int | None:
        """While any stream is under way, long prompts are read in steps short enough to keep it smooth."""
        running = self.scheduler.running
        if any(sequence.num_computed >= sequence.num_prompt for sequence in running):
            return max(self.cost.smooth_rows, len(running) + FEWEST_ROWS)
        return None

    def _collect(self, plan: Plan, result: Result) -> list[Update]:
        updates: list[Update] = []
        tokens, logprobs = result.tokens.tolist(), result.logprobs.tolist()
        pool = self.scheduler.pool
        for sequence, end, sample, position in plan.chunks:
            draft = plan.drafts.get(sequence, ())
            self.num_drafted += len(draft)
            while position <= end and not sequence.finished:
                score = read_score(sequence, result, sample) if sequence.wants_scores else None
                if logprobs[sample] != logprobs[sample]:  # NaN
                    logging.error("a request failed because the model's logits were not finite")
                    updates.append(self._fail(sequence, "error"))
                elif result.vectors is not None:
                    report = PromptReport(0, sequence.queued_seconds, [], result.vectors[sample].tobytes())
                    updates.append(Update(sequence.request.id, None, None, "stop", report))
                    self.abort(sequence.request.id)
                elif sequence.constraint and sequence.tokens[position] < 0:
                    if self.grammar_seconds >= GRAMMAR_SECONDS:
                        self.postponed.append(
                            partial(self._accept_constrained, sequence, position, tokens[sample], score)
                        )
                        break
                    updates += self._accept_constrained(sequence, position, tokens[sample], score)
                elif position >= sequence.num_prompt:
                    updates.append(self._accept(sequence, position, tokens[sample], score))
                elif score:
                    sequence.prompt_scores.append(score.packed)
                if draft and position == end and draft[0] == tokens[sample] and not sequence.finished:
                    # The guess was right, so its row counts as if it had been a step of its own.
                    draft, end = draft[1:], end + 1
                    sequence.tokens.append(-1)
                    sequence.num_computed, sequence.next_scored = end, end + 1
                    self.num_accepted += 1
                sample, position = sample + 1, position + 1
            filled_block = end // pool.block_size > sequence.num_published // pool.block_size
            if (filled_block or end <= sequence.num_prompt) and sequence.blocks:
                pool.publish(sequence, end)
        return updates

    def _fail(self, sequence: Sequence, finish: Finish) -> Update:
        self.abort(sequence.request.id)
        return Update(sequence.request.id, None, None, finish, None)

    def _accept_constrained(self, sequence: Sequence, position: int, token: int, score: Score | None) -> list[Update]:
        """Forced tokens are sent at once, unless they must wait for a step to score them."""
        if sequence.finished:
            return []
        sequence.tokens[position], started = token, time.perf_counter()
        try:
            sequence.follow_grammar(token)
        except Exception:
            return [self._fail(sequence, "bad_grammar")]
        finally:
            self.grammar_seconds += time.perf_counter() - started
        if not sequence.wants_scores:
            sequence.next_scored = len(sequence.tokens)
        ready = enumerate(sequence.tokens[position : sequence.next_scored], position)
        return [self._accept(sequence, at, each, score) for at, each in ready if not sequence.finished]

    def _accept(self, sequence: Sequence, position: int, token: int, score: Score | None) -> Update:
        request = sequence.request
        sequence.tokens[position] = token
        report = None
        if position == sequence.num_prompt:
            report = PromptReport(sequence.num_cached or 0, sequence.queued_seconds, sequence.prompt_scores)
        finish: Finish | None = None
        if token in request.end_tokens:
            finish = "stop"
        elif position + 1 == sequence.max_length:
            finish = sequence.last_finish
        if finish:
            self.abort(request.id)
            if request.max_tokens == 0:
                return Update(request.id, None, None, "length", report)
        return Update(request.id, token, score, finish, report)


def read_score(sequence: Sequence, result: Result, sample: int) -> Score:
    count = sequence.request.sampling.top_logprobs
    tokens, logprobs = result.top_tokens[sample, :count].tolist(), result.top_logprobs[sample, :count].tolist()
    return Score.of(float(result.logprobs[sample]), tokens, logprobs)
