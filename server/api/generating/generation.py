"""The one path from validated prompts to deltas of text. Every generating route translates to and from it."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Container, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from ...engine.protocol import Request, Sampling, Score, Update
from ...text.choice import Choice, Delta, Scored
from ...text.detokenizer import token_name
from ...text.form import ReplyForm
from ...text.generation_config import SAMPLING_DEFAULTS
from ..errors import ApiError
from ..middleware.request_log import Call
from ..reply.json_writer import LazyList
from ..request.fields import Json, SamplingFields
from ..routes import metrics
from ..served import ServedModel

# How a choice can end badly: the status and message.
FAILURES = {
    "error": (500, "The engine failed while generating this reply."),
    "bad_grammar": (400, "A schema is too complex to enforce, or nothing can satisfy it."),
    "shutdown": (503, "The server shut down before this reply was finished."),
}
UPDATES_AT_ONCE = 1000  # more can pile up behind a slow client, and would hold up the event loop


def failure(finish: str | None) -> ApiError:
    status, message = FAILURES[finish or "error"]
    return ApiError(message, status=status)


@dataclass
class Job:
    """What a route works out from its own fields."""

    prompts: Iterable[list[int]]
    param: str  # the field that they came from
    max_tokens: int | None
    default_max_tokens: int | None = None  # None leaves it to the model, which may run to the end of the context
    top_logprobs: int | None = None
    score_prompt: bool = False
    form: ReplyForm | None = None  # None continues the prompt as plain text
    grammar: str | None = None
    fallback_grammar: str | None = None
    stops: list[str] = field(default_factory=list)
    prediction: list[int] = field(default_factory=list)


class Generation:
    """Building one validates it. Nothing reaches the engine until `deltas` is read."""

    def __init__(self, model: ServedModel, fields: SamplingFields, job: Job, call: Call) -> None:
        self.model, self.n, self.call = model, fields.n, call
        model.check_ids(fields.stop_token_ids, "stop_token_ids")
        sampling = choose_sampling(model, fields, job.top_logprobs)
        end_tokens = frozenset(fields.stop_token_ids).union(() if fields.ignore_eos else model.text.end_tokens)
        stops = ([fields.stop] if isinstance(fields.stop, str) else fields.stop) + job.stops
        stops += model.text.generation.stop_strings
        self.may_be_refused = job.grammar is not None  # some schemas fail only against the vocabulary
        self.choices: list[Choice] = []
        group = next(model.engine.ids)
        start = [] if model.loaded.start_token is None else [model.loaded.start_token]
        if start and job.score_prompt:
            raise ApiError("'echo' cannot score the prompt of an encoder-decoder model.", "echo")
        form = job.form or (ReplyForm() if start else None)  # a decoder's text does not continue its encoder's
        for prompt in job.prompts:
            prompt = prompt or model.text.empty_prompt
            num_input, prompt = len(prompt) * len(start), prompt + start
            max_tokens = choose_limit(model, job, len(prompt), fields.min_tokens)
            model.check_ids(prompt, job.param)
            bans = model.text.generation.bans(len(prompt) - num_input)
            for choice in range(fields.n):
                request = Request(
                    id=next(model.engine.ids),
                    prompt=prompt,
                    max_tokens=max_tokens,
                    sampling=sampling,
                    model=model.index,
                    num_input=num_input,
                    group=group,
                    tenant=call.tenant,
                    choice=choice,
                    end_tokens=end_tokens,
                    min_tokens=fields.min_tokens,
                    score_prompt=job.score_prompt and choice == 0,
                    grammar=job.grammar,
                    fallback_grammar=job.fallback_grammar,
                    bans=bans,
                    prediction=job.prediction,
                )
                self.choices.append(Choice(len(self.choices), request, model.text.tokenizer, stops, form))
        model.check_room(len(self.choices))

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yield all that has arrived since the last time. Closing the generator aborts what is left."""
        engine, arrived = self.model.engine, asyncio.Event()
        running = {choice.request.id: choice for choice in self.choices}
        name, last, outcome = self.model.names[0], self.call.started, "client_left"
        wait, gap = metrics.FIRST_TOKEN.labels(name), metrics.GAP.labels(name)
        inbox: dict[int, list[Update]] = {}

        def listen(update: Update) -> None:
            inbox.setdefault(update.id, []).append(update)
            arrived.set()
            if update.prompt:
                metrics.QUEUE.labels(name).observe(update.prompt.queued_seconds)

        engine.submit([choice.request for choice in self.choices], listen)
        try:
            while running:
                await (asyncio.sleep(0) if inbox else arrived.wait())
                deltas = [running[each].add(updates) for each, updates in take_updates(inbox, running).items()]
                arrived.clear()
                if not deltas:
                    continue
                wait.observe((now := time.monotonic()) - last)
                wait, last = gap, now
                for delta in deltas:
                    if delta.finish in FAILURES:
                        raise failure(outcome := delta.finish)
                    if delta.finish:
                        engine.abort([running.pop(self.choices[delta.index].request.id).request.id])
                yield deltas
        finally:
            engine.abort(list(running))
            self._record(outcome if running else "done")

    def _record(self, outcome: str) -> None:
        usage, name = self.usage(), self.model.names[0]
        counts = {
            "prompt_tokens": (metrics.PROMPT_TOKENS, usage["prompt_tokens"]),
            "cached_tokens": (metrics.CACHED_TOKENS, usage["prompt_tokens_details"]["cached_tokens"]),
            "output_tokens": (metrics.OUTPUT_TOKENS, usage["completion_tokens"]),
        }
        self.call.notes |= {"outcome": outcome} | {key: count for key, (_, count) in counts.items()}
        for counter, count in counts.values():
            counter.labels(name).inc(count)

    async def whole(self) -> list[Delta]:
        """Each choice's deltas, end to end."""
        wholes = [Delta(index, [], [], None) for index in range(len(self.choices))]
        async with aclosing(self.deltas()) as stream:
            async for deltas in stream:
                for delta in deltas:
                    wholes[delta.index].extend(delta)
        return wholes

    def usage(self) -> Json:
        firsts = self.choices[:: self.n]  # a prompt counts once
        prompt = sum(choice.request.num_input or len(choice.request.prompt) for choice in firsts)
        completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.num_reasoning for choice in self.choices)},
        }

    def describe(self, scored: list[Scored]) -> LazyList:
        """Logprobs as chat and Responses show them, which leaves out the token that ends the turn."""

        def entry(token: int, logprob: float) -> Json:
            piece = self.model.text.tokenizer.bytes_of(token)
            return {"token": token_name(piece), "logprob": logprob, "bytes": list(piece)}

        def described(pair: tuple[int, Score]) -> Json:
            token, score = pair
            return entry(token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}

        ends = self.choices[0].request.end_tokens
        return LazyList([(token, score) for token, score, _ in scored if score and token not in ends], described)


def take_updates(inbox: dict[int, list[Update]], running: Container[int]) -> dict[int, list[Update]]:
    """An equal share of each choice's. Those of a choice that a stop string has ended are dropped."""
    share, taken = UPDATES_AT_ONCE // max(len(inbox), 1), {}
    for request_id, updates in list(inbox.items()):
        if request_id in running:
            taken[request_id] = updates[:share]
        del updates[:share]
        if not updates or request_id not in running:
            del inbox[request_id]
    return taken


def choose_sampling(model: ServedModel, fields: SamplingFields, top_logprobs: int | None) -> Sampling:
    model.check_ids(list(fields.logit_bias), "logit_bias")
    given = {name: value for name in SAMPLING_DEFAULTS if (value := getattr(fields, name)) is not None}
    settings = model.text.defaults | given
    return Sampling(
        **settings | {"top_k": max(settings.get("top_k", 0), 0)},
        seed=secrets.randbits(63) if fields.seed is None else fields.seed,
        frequency_penalty=fields.frequency_penalty,
        presence_penalty=fields.presence_penalty,
        logit_bias=fields.logit_bias,
        top_logprobs=top_logprobs if top_logprobs is None else min(top_logprobs, model.loaded.vocab_size),
    )


def choose_limit(model: ServedModel, job: Job, num_prompt: int, min_tokens: int) -> int:
    room = model.loaded.capacity.max_context - num_prompt
    asked = max(min_tokens, 1) if job.max_tokens is None else job.max_tokens
    if asked > room:
        sizes = f"{num_prompt + asked} tokens ({num_prompt} in the prompt, {asked} for the completion)"
        raise model.too_long(f"you requested {sizes}", job.param)
    if min_tokens > asked:
        raise ApiError("'min_tokens' is more than the limit on tokens.", "min_tokens")
    usual = job.default_max_tokens or model.text.generation.max_new_tokens or room
    return min(max(usual, asked), room) if job.max_tokens is None else asked
