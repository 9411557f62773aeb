"""POST /v1/completions"""

import asyncio
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from redpoll.model.batch import MAX_TOP_LOGPROBS
from redpoll.server.api.call import call_of
from redpoll.server.api.envelope import reply
from redpoll.server.api.errors import ApiError
from redpoll.server.api.generation import Generation, Job
from redpoll.server.api.limits import MAX_CHOICES
from redpoll.server.api.schemas import ChoiceFields, Json, TokenIds
from redpoll.server.api.served import find_served
from redpoll.server.api.transport import JsonRoute
from redpoll.server.text.choice import Delta, Scored
from redpoll.server.text.detokenizer import Detokenizer, token_name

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

    def prepare() -> Generation:
        add_special = fields.add_special_tokens
        # Lazily, so that the first prompt past the context spares us the rest.
        prompts = (model.encode(p, add_special, "prompt") if isinstance(p, str) else p for p in fields.prompts)
        score_prompt = fields.echo and fields.logprobs is not None
        job = Job(prompts, "prompt", fields.limit, 16, fields.logprobs, score_prompt)
        return Generation(model, fields, job, call_of(request))

    generation = await asyncio.to_thread(prepare)
    return reply(generation, fields, CompletionWriter(fields, generation))


class CompletionWriter:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: CompletionRequest, generation: Generation) -> None:
        self.fields, self.choices, self.tokenizer = fields, generation.choices, generation.model.text.tokenizer
        self.prompts = [p if isinstance(p, str) else self.tokenizer.decode(p) for p in fields.prompts]
        self.started: set[int] = set()
        self.early: dict[int, list[Delta]] = {}

    def whole(self, delta: Delta) -> Json:
        prompt = self.prompts[delta.index // self.fields.n]
        text, scored = delta.text, [each._replace(offset=len(prompt) + each.offset) for each in delta.scored]
        if self.fields.echo and delta.index not in self.started:
            text = prompt + text
            scored = self._scored_prompt(delta.index, prompt) + scored if self.fields.logprobs is not None else []
        self.started.add(delta.index)
        logprobs = None if self.fields.logprobs is None else self._logprobs(scored)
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

    def _scored_prompt(self, index: int, text: str) -> list[Scored]:
        choice = self.choices[index - index % self.fields.n]
        detokenizer, offset, scored = Detokenizer(self.tokenizer, starts_text=not text.startswith(" ")), 0, []
        for token, score in zip(choice.request.prompt, [None, *choice.prompt_scores], strict=True):
            scored.append(Scored(token, score, min(offset, len(text))))
            offset += len(detokenizer.add(token))
            if token in self.tokenizer.control_ids and text.startswith(name := self._name(token), offset):
                offset += len(name)
        return scored

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.score and each.score.logprob for each in scored],
            "top_logprobs": [
                score and {self._name(token): logprob for token, logprob in [*score.top, (chosen, score.logprob)]}
                for chosen, score, _ in scored
            ],
            "text_offset": [each.offset for each in scored],
        }

    def _name(self, token: int) -> str:
        return token_name(self.tokenizer.bytes_of(token))
