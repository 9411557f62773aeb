"""The loop: schedule a step, launch it, and turn a step's result into updates."""

from collections.abc import Callable

from redpoll.model.batch import Backend, Result
from redpoll.server.engine.plan import Plan
from redpoll.server.engine.protocol import Finish, PromptReport, Request, Score, Update
from redpoll.server.engine.scheduler import Scheduler
from redpoll.server.engine.sequence import Sequence


class Engine:
    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.scheduler = Scheduler(backend.capacity)
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: tuple[Plan, Callable[[], Result]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.in_flight)

    def add(self, request: Request) -> None:
        self.sequences[request.id] = sequence = Sequence(request, self.vocab_size)
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.finished = True
            self.scheduler.remove(sequence)

    def step(self) -> list[Update]:
        """If the back end overlaps, the updates are the previous step's, read while this one runs."""
        plan = self.scheduler.schedule()
        launched = (plan, self.backend.launch(plan.batch())) if plan.chunks else None
        if self.backend.overlaps:
            launched, self.in_flight = self.in_flight, launched
        return self._collect(launched[0], launched[1]()) if launched else []

    def _collect(self, plan: Plan, result: Result) -> list[Update]:
        updates: list[Update] = []
        tokens, logprobs = result.tokens.tolist(), result.logprobs.tolist()
        pool = self.scheduler.pool
        for sequence, end, sample, position in plan.chunks:
            if sequence.blocks and (end <= sequence.num_prompt or end % pool.block_size == 0):
                pool.publish(sequence, end)
            while position <= end and not sequence.finished:
                score = read_score(sequence, result, sample) if sequence.wants_scores else None
                if logprobs[sample] != logprobs[sample]:  # NaN
                    updates.append(Update(sequence.request.id, None, None, "error", None))
                    self.abort(sequence.request.id)
                elif position >= sequence.num_prompt:
                    updates.append(self._accept(sequence, position, tokens[sample], score))
                elif score:
                    sequence.prompt_scores.append(score)
                sample, position = sample + 1, position + 1
        return updates

    def _accept(self, sequence: Sequence, position: int, token: int, score: Score | None) -> Update:
        request = sequence.request
        sequence.tokens[position] = token
        report = None
        if position == sequence.num_prompt:
            report = PromptReport(sequence.num_cached or 0, sequence.prompt_scores)
        finish: Finish | None = None
        if token in request.end_tokens:
            finish = "stop"
        elif position + 1 == sequence.max_length:
            finish = "length"
        if finish:
            self.abort(request.id)
            if request.max_tokens == 0:
                return Update(request.id, None, None, "length", report)
        return Update(request.id, token, score, finish, report)


def read_score(sequence: Sequence, result: Result, sample: int) -> Score:
    count = sequence.request.sampling.top_logprobs
    top = zip(result.top_tokens[sample, :count].tolist(), result.top_logprobs[sample, :count].tolist(), strict=True)
    return Score(float(result.logprobs[sample]), list(top))
