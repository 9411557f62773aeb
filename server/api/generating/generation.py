"""The one path from validated prompts to deltas of text. Every generating route translates to and from it."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from ...engine.protocol import PromptReport
from ...text.choice import Choice, Delta, Scored
from ...text.detokenizer import token_name
from ...text.form import ReplyForm
from .. import metrics
from ..record import RequestRecord
from ..reply.ids import new_id
from ..reply.json_writer import LazyList
from ..request.fields import Json
from ..request.sampling_fields import SamplingFields
from ..served import ServedModel
from ..submission import FAILURES, Submission, failure
from .job import Job, build_requests


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int  # of the prompt's
    completion: int
    reasoning: int  # of the completion's

    @property
    def total(self) -> int:
        return self.prompt + self.completion


class Generation:
    """All the choices of one request. Building it validates them; nothing reaches the engine until `deltas` is read."""

    def __init__(self, model: ServedModel, fields: SamplingFields, job: Job, record: RequestRecord) -> None:
        self.model = model
        self.record = record
        self.may_be_refused = job.grammar is not None  # some schemas fail only in the engine, against the vocabulary
        self.requests = build_requests(model, fields, job, record.tenant)

        stops = [*fields.stop_strings, *job.stops, *model.text.generation.stop_strings]
        form = job.form
        if form is None and model.loaded.start_token is not None:
            form = ReplyForm()  # a decoder's text does not continue its encoder's
        self.form = form or ReplyForm()
        self.choices = [
            Choice(index, request, model.text.tokenizer, stops, form) for index, request in enumerate(self.requests)
        ]
        self.first_choices = self.choices[:: fields.n]  # one for each prompt
        model.check_queue_room(len(self.choices))

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yield all that has arrived since the last time. Closing the generator aborts what is left."""
        first_token_histogram = metrics.FIRST_TOKEN.labels(self.model.name)
        gap_histogram = metrics.GAP.labels(self.model.name)
        histogram = first_token_histogram
        waiting_since = self.record.started
        outcome = "client_left"

        with Submission(self.model.engine, self.requests, on_prompt=self._observe_queue_time) as submission:
            try:
                while submission.running:
                    updates_by_choice = await submission.next_updates()
                    deltas = [self.choices[index].add(updates) for index, updates in updates_by_choice.items()]

                    now = time.monotonic()
                    histogram.observe(now - waiting_since)
                    histogram = gap_histogram
                    waiting_since = now

                    for delta in deltas:
                        if delta.finish in FAILURES:
                            outcome = delta.finish
                            raise failure(delta.finish)
                        if delta.finish:
                            submission.end(delta.index)
                    yield deltas
            finally:
                self._record_usage(outcome if submission.running else "done")

    async def whole(self) -> list[Delta]:
        """Run to the end, and return each choice's deltas as one."""
        wholes = [Delta(index, pieces=[], scored=[], finish=None) for index in range(len(self.choices))]
        async with aclosing(self.deltas()) as stream:
            async for deltas in stream:
                for delta in deltas:
                    wholes[delta.index].extend(delta)
        return wholes

    def usage(self) -> Usage:
        """So far. A prompt counts once however many choices it has, and without a decoder's start token."""
        return Usage(
            prompt=sum(choice.request.num_input or len(choice.request.prompt) for choice in self.first_choices),
            cached=sum(choice.num_cached for choice in self.first_choices),
            completion=sum(choice.num_tokens for choice in self.choices),
            reasoning=sum(choice.num_reasoning for choice in self.choices),
        )

    def call_id(self, index: int) -> str:
        """For a choice's call with that index: the one in the reply's own text, if that has any."""
        return self.form.call_id(index) or new_id("call_")

    def describe_logprobs(self, scored: list[Scored]) -> LazyList:
        """Logprobs as chat and Responses show them, which leaves out the token that ends the turn."""
        end_tokens = self.requests[0].end_tokens
        shown = [entry for entry in scored if entry.score and entry.token not in end_tokens]
        return LazyList(shown, self._describe_with_alternatives)

    def _describe_with_alternatives(self, scored: Scored) -> Json:
        assert scored.score
        described = self._describe_token(scored.token, scored.score.logprob)
        described["top_logprobs"] = [self._describe_token(token, logprob) for token, logprob in scored.score.top]
        return described

    def _describe_token(self, token: int, logprob: float) -> Json:
        token_bytes = self.model.text.tokenizer.bytes_of(token)
        return {"token": token_name(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}

    def _observe_queue_time(self, report: PromptReport) -> None:
        metrics.QUEUE.labels(self.model.name).observe(report.queued_seconds)

    def _record_usage(self, outcome: str) -> None:
        usage = self.usage()
        self.record.log_fields |= {
            "outcome": outcome,
            "prompt_tokens": usage.prompt,
            "cached_tokens": usage.cached,
            "output_tokens": usage.completion,
        }
        metrics.PROMPT_TOKENS.labels(self.model.name).inc(usage.prompt)
        metrics.CACHED_TOKENS.labels(self.model.name).inc(usage.cached)
        metrics.OUTPUT_TOKENS.labels(self.model.name).inc(usage.completion)
