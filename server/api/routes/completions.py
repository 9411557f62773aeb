"""POST /v1/completions"""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ....model.batch import MAX_TOP_LOGPROBS
from ...engine.protocol import Score
from ...text.choice import Delta, Scored
from ...text.detokenizer import Detokenizer, token_name
from ..errors import ApiError
from ..generating.choice_reply import reply
from ..generating.generation import Generation, Job
from ..limits import MAX_CHOICES
from ..middleware.request_log import call_of
from ..reply.json_writer import LazyList
from ..request.body import JsonRoute
from ..request.fields import ChoiceFields, Json, TokenIds
from ..served import find_served

router = APIRouter(route_class=JsonRoute)
Several = Field(max_length=MAX_CHOICES, fail_fast=True)


class CompletionRequest(ChoiceFields):
    unsupported: ClassVar[dict[str, list[Any]]] = ChoiceFields.unsupported | {
        "suffix": [""],
        "response_format": [{"type": "text"}],
    }
    prompt: str | TokenIds | Annotated[list[str], Several] | Annotated[list[TokenIds], Several]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


@router.post("/v1/completions")
async def create_completion(fields: CompletionRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    if fields.best_of not in (None, 1, fields.n):
        raise ApiError("'best_of' is not supported: use 'n'.", "best_of", "unsupported_parameter")

    if len(fields.prompts) * fields.n > MAX_CHOICES:
        raise ApiError(f"The number of prompts times 'n' must be at most {MAX_CHOICES}.", "n")

    def prepare() -> Response:
        add_special = fields.add_special_tokens
        # Lazily, so that the first prompt past the context spares us the rest.
        prompts = (model.encode(p, add_special, "prompt") if isinstance(p, str) else p for p in fields.prompts)
        score_prompt = fields.echo and fields.logprobs is not None
        job = Job(prompts, "prompt", fields.limit, 16, fields.logprobs, score_prompt)
        generation = Generation(model, fields, job, call_of(request))
        return reply(generation, fields, CompletionWriter(fields, generation))

    return await asyncio.to_thread(prepare)


class CompletionWriter:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: CompletionRequest, generation: Generation) -> None:
        self.fields, self.choices, self.tokenizer = fields, generation.choices, generation.model.text.tokenizer
        self.prompts = [p if isinstance(p, str) else self.tokenizer.decode(p) for p in fields.prompts]
        firsts = zip(self.choices[:: fields.n], self.prompts, strict=True)
        self.offsets = [self._offsets(each.request.prompt, text) for each, text in firsts if each.request.score_prompt]
        self.started: set[int] = set()
        self.early: dict[int, list[Delta]] = {}

    def whole(self, delta: Delta) -> Json:
        number = delta.index // self.fields.n
        echoes = self.fields.echo and delta.index not in self.started
        self.started.add(delta.index)
        text = self.prompts[number] + delta.text if echoes else delta.text
        logprobs = None if self.fields.logprobs is None else self._logprobs(number, echoes, delta.scored)
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def chunks(self, delta: Delta) -> list[Json]:
        # Only a prompt's first choice scores it, so the others wait for that one to start.
        first = delta.index - delta.index % self.fields.n
        if delta.index != first and first not in self.started and self.choices[first].request.score_prompt:
            self.early.setdefault(first, []).append(delta)
            return []
        if delta.text or delta.scored or delta.finish or delta.index not in self.started:
            return [self.whole(each) for each in [delta, *self.early.pop(delta.index, [])]]
        return []

    def _offsets(self, tokens: list[int], text: str) -> list[int]:
        """Where each of a prompt's tokens starts."""
        detokenizer, offset, offsets = Detokenizer(self.tokenizer, starts_text=not text.startswith(" ")), 0, []
        for token in tokens:
            offsets.append(min(offset, len(text)))
            offset += len(detokenizer.add(token))
            if token in self.tokenizer.control_ids and text.startswith(name := self._name(token), offset):
                offset += len(name)
        return offsets

    def _logprobs(self, number: int, echoes: bool, generated: list[Scored]) -> Json:
        first = self.choices[number * self.fields.n]
        prompt = first.request.prompt if echoes else []

        def scored(at: int) -> Scored:
            if at >= len(prompt):
                token, score, offset = generated[at - len(prompt)]
                return Scored(token, score, len(self.prompts[number]) + offset)
            score = Score(first.prompt_scores[at - 1]) if at else None
            return Scored(prompt[at], score, self.offsets[number][at])

        def column(write: Callable[[Scored], object]) -> LazyList:
            return LazyList(range(len(prompt) + len(generated)), lambda at: write(scored(at)))

        return {
            "tokens": column(lambda each: self._name(each.token)),
            "token_logprobs": column(lambda each: each.score and each.score.logprob),
            "top_logprobs": column(self._top),
            "text_offset": column(lambda each: each.offset),
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        if not (score := scored.score):
            return None
        return {self._name(token): logprob for token, logprob in [*score.top, (scored.token, score.logprob)]}

    def _name(self, token: int) -> str:
        return token_name(self.tokenizer.bytes_of(token))
