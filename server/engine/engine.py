"""The loop: schedule a step, launch it, and turn a step's result into updates."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import isnan
from typing import NamedTuple

import numpy as np

from ...model.batch import Backend, Result
from .constraint import Constraint
from .cost import MIN_CHUNK_ROWS, StepCost
from .plan import Chunk, Drafts, Plan
from .protocol import Finish, PromptReport, Request, Score, Update
from .scheduler import Scheduler
from .sequence import Sequence
from .speculation.drafters import choose_drafter
from .speculation.speculator import Speculator

MASK_SECONDS_PER_STEP = 0.03  # the constrained sequences that are left over sit the next step out
PLACEHOLDER = -1  # in a sequence's tokens, for one that has been drawn but not yet read


@dataclass(slots=True)
class LaunchedStep:
    plan: Plan
    wait_for_result: Callable[[], Result]


class DrawnToken(NamedTuple):
    """One that its sequence's constraint has yet to see."""

    sequence: Sequence
    position: int
    token: int
    score: Score | None


class Engine:
    """Serves one model: `add` requests, and call `step` for as long as it is `busy`."""

    def __init__(self, backend: Backend, vocab_size: int, speculate: bool = True, draft: Backend | None = None) -> None:
        self.backend = backend
        self.vocab_size = vocab_size
        self.scheduler = Scheduler(backend.capacity)
        self.cost = StepCost()
        self.speculator: Speculator | None = None
        if speculate:
            drafter = choose_drafter(backend, draft, vocab_size, self.scheduler.pool)
            self.speculator = Speculator(backend.capacity, backend.overlaps, self.cost, drafter)

        self.sequences: dict[int, Sequence] = {}  # running or waiting, by request id
        self.in_flight: LaunchedStep | None = None  # only if the back end overlaps steps
        self.postponed: deque[DrawnToken] = deque()  # for lack of time for their masks
        self.mask_seconds = 0.0  # spent in this step
        self.updates: list[Update] = []  # of this step
        self.num_drafted = 0
        self.num_accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.in_flight)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        if len(request.prompt) + request.max_tokens > self.backend.capacity.max_context:
            raise ValueError("past the context")  # a replica may come back with a shorter one
        sequence = Sequence(request, self.vocab_size, constraint)
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """A request that has ended, or that is not this engine's, is ignored."""
        if request_id in self.sequences:
            self._remove(self.sequences[request_id])

    def step(self) -> list[Update]:
        """Run one step, and return its updates.

        A step that only drafts has none. If steps overlap they are the previous step's, read while this one runs.
        """
        self.updates = []
        self.mask_seconds = 0.0
        while self.postponed and self.mask_seconds < MASK_SECONDS_PER_STEP:
            self._accept_constrained(self.postponed.popleft())

        speculator = self.speculator
        if speculator and not self.postponed and speculator.is_worthwhile(len(self.scheduler.running)):
            self._step_with_drafts(speculator)
        else:
            self._run({}, overlap=self.backend.overlaps)
        return self.updates

    # Launching a step

    def _step_with_drafts(self, speculator: Speculator) -> None:
        """A draft follows a sequence's last token, so no step can be in flight while drafts are made."""
        if self.in_flight:
            step = self.in_flight
            self.in_flight = None
            self._read(step.plan, step.wait_for_result())
            return
        drafts = speculator.propose(self.scheduler.running, others_wait=bool(self.scheduler.waiting))
        if drafts is not None:
            self._run(drafts, overlap=False)

    def _run(self, drafts: Drafts, overlap: bool) -> None:
        """Launch a step, and read one: the same, or with `overlap` the one before."""
        started = time.perf_counter()
        max_rows = None if drafts else self._rows_that_keep_streams_smooth()
        plan = self.scheduler.schedule(drafts, max_rows)
        launched = LaunchedStep(plan, self.backend.launch(plan.batch())) if plan.chunks else None

        if overlap:
            due = self.in_flight
            self.in_flight = launched
        else:
            due = launched
        if due is None:
            return
        result = due.wait_for_result()
        # With overlap, the time from one launch to the next stands for a step's. The last step has no such time.
        if launched and not due.plan.encodes:
            self.cost.observe(due.plan.num_rows, time.perf_counter() - started)
        self._read(due.plan, result)

    def _rows_that_keep_streams_smooth(self) -> int | None:
        """While any sequence is past its prompt, long prompts are read in short steps. Otherwise there is no limit."""
        running = self.scheduler.running
        for sequence in running:
            if sequence.num_computed_tokens >= sequence.num_prompt_tokens:
                return max(self.cost.smooth_rows, len(running) + MIN_CHUNK_ROWS)
        return None

    # Reading its result

    def _read(self, plan: Plan, result: Result) -> None:
        # Lists are much quicker to index than arrays.
        tokens = result.tokens.tolist()
        logprobs = result.logprobs.tolist()
        pool = self.scheduler.pool
        block_size = pool.block_size
        for chunk in plan.chunks:
            sequence = chunk.sequence
            sample = chunk.first_sample
            position = chunk.first_sample_position
            if chunk.draft:
                self.num_drafted += len(chunk.draft)
            while position <= chunk.end and not sequence.finished:
                token = tokens[sample]
                score = read_score(result, sample, sequence) if sequence.wants_scores else None
                if isnan(logprobs[sample]):
                    logging.error("a request failed because the model's logits were not finite")
                    self._fail(sequence, "error")
                elif result.vectors is not None:
                    self._finish_with_vector(sequence, result.vectors[sample])
                elif position < sequence.num_prompt_tokens:
                    if score:
                        sequence.prompt_scores.append(score.packed)
                elif not sequence.constraint or sequence.tokens[position] >= 0:  # or its constraint forced it
                    self._accept(sequence, position, token, score)
                elif self.mask_seconds < MASK_SECONDS_PER_STEP:
                    self._accept_constrained(DrawnToken(sequence, position, token, score))
                else:
                    self.postponed.append(DrawnToken(sequence, position, token, score))
                    break
                if chunk.draft and position == chunk.end and token == chunk.draft[0] and not sequence.finished:
                    self._accept_guess(chunk)
                sample += 1
                position += 1

            # Others may be waiting for a prompt's tokens. A reply's are published only as they fill a block.
            has_filled_block = chunk.end // block_size > sequence.num_published_tokens // block_size
            if (has_filled_block or chunk.end <= sequence.num_prompt_tokens) and sequence.block_table:
                # It has less than this chunk if it was preempted and admitted again while the step ran.
                pool.publish(sequence, min(chunk.end, sequence.num_computed_tokens))

    def _accept_guess(self, chunk: Chunk) -> None:
        """The draft's next token was right, so its row joins the chunk, as if it had been a step of its own."""
        assert chunk.draft
        chunk.draft = chunk.draft[1:]
        chunk.end += 1
        sequence = chunk.sequence
        sequence.tokens.append(PLACEHOLDER)
        sequence.num_computed_tokens = chunk.end
        sequence.next_sample_position = chunk.end + 1
        self.num_accepted += 1

    def _accept_constrained(self, drawn: DrawnToken) -> None:
        """Accept a token, and those that the constraint forces after it, unless they need a step to score them."""
        sequence = drawn.sequence
        if sequence.finished:  # it was aborted while the token was postponed
            return
        sequence.tokens[drawn.position] = drawn.token
        started = time.perf_counter()
        try:
            sequence.advance_constraint(drawn.token)
        except Exception:
            self._fail(sequence, "bad_grammar")
            return
        finally:
            self.mask_seconds += time.perf_counter() - started

        if not sequence.wants_scores:
            sequence.next_sample_position = len(sequence.tokens)
        ready_tokens = sequence.tokens[drawn.position : sequence.next_sample_position]
        for position, token in enumerate(ready_tokens, start=drawn.position):
            if not sequence.finished:
                self._accept(sequence, position, token, drawn.score)

    def _accept(self, sequence: Sequence, position: int, token: int, score: Score | None) -> None:
        """Make a token part of the reply, and end the sequence if it is the last."""
        request = sequence.request
        sequence.tokens[position] = token

        report = None
        if position == sequence.num_prompt_tokens:
            report = PromptReport(
                num_cached=sequence.num_cached_tokens or 0,
                queued_seconds=sequence.queued_seconds,
                packed_scores=sequence.prompt_scores,
            )

        finish: Finish | None = None
        if token in request.end_tokens:
            finish = "stop"
        elif position + 1 == sequence.max_length:
            finish = sequence.finish_at_max_length

        if finish:
            self._remove(sequence)
            if request.max_tokens == 0:  # only the prompt was wanted
                self.updates.append(Update(request.id, finish="length", prompt=report))
                return
        self.updates.append(Update(request.id, token, score, finish, report))

    # Ending a sequence

    def _finish_with_vector(self, sequence: Sequence, vector: np.ndarray) -> None:
        report = PromptReport(
            num_cached=0,
            queued_seconds=sequence.queued_seconds,
            packed_scores=[],
            vector=vector.tobytes(),
        )
        self._remove(sequence)
        self.updates.append(Update(sequence.request.id, finish="stop", prompt=report))

    def _fail(self, sequence: Sequence, finish: Finish) -> None:
        self._remove(sequence)
        self.updates.append(Update(sequence.request.id, finish=finish))

    def _remove(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.sequences[sequence.request.id]
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.forget(sequence)


def read_score(result: Result, sample: int, sequence: Sequence) -> Score:
    num_top = sequence.request.sampling.top_logprobs
    return Score.of(
        logprob=float(result.logprobs[sample]),
        top_tokens=result.top_tokens[sample, :num_top].tolist(),
        top_logprobs=result.top_logprobs[sample, :num_top].tolist(),
    )
