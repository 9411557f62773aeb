"""POST /v1/completions"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ....model.batch import MAX_TOP_LOGPROBS
from ...engine.protocol import Score
from ...text.choice import Delta, Scored
from ...text.detokenizer import Detokenizer, token_name
from ..errors import ApiError
from ..generating.choice_reply import reply_with_choices
from ..generating.generation import Generation
from ..generating.job import Job
from ..limits import MAX_CHOICES
from ..record import record_of
from ..reply.json_writer import LazyList
from ..request.body import JsonRoute
from ..request.fields import Json, TokenIds, Unsupported
from ..request.foreign_fields import refuse
from ..request.sampling_fields import ChoiceFields
from ..served import ServedModel, find_served

router = APIRouter(route_class=JsonRoute)

DEFAULT_MAX_TOKENS = 16  # OpenAI's
PROMPT_LIST = Field(max_length=MAX_CHOICES, fail_fast=True)


class CompletionRequest(ChoiceFields):
    unsupported: ClassVar[Unsupported] = {
        **ChoiceFields.unsupported,
        **refuse("suffix", unless=[""]),
        **refuse("response_format", unless=[{"type": "text"}]),
    }

    prompt: str | TokenIds | Annotated[list[str], PROMPT_LIST] | Annotated[list[TokenIds], PROMPT_LIST]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)


@router.post("/v1/completions")
async def create_completion(fields: CompletionRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    if fields.best_of not in (None, 1, fields.n):
        raise ApiError("'best_of' is not supported: use 'n'.", "best_of", code="unsupported_parameter")
    if len(fields.prompts) * fields.n > MAX_CHOICES:
        raise ApiError(f"The number of prompts times 'n' must be at most {MAX_CHOICES}.", "n")

    def prepare() -> Response:
        job = Job(
            prompts=encode_prompts(model, fields),
            prompt_param="prompt",
            max_tokens=fields.token_limit,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            top_logprobs=fields.logprobs,
            score_prompt=fields.echo and fields.logprobs is not None,
        )
        generation = Generation(model, fields, job, record_of(request))
        return reply_with_choices(generation, fields, CompletionWriter(fields, generation))

    return await asyncio.to_thread(prepare)


def encode_prompts(model: ServedModel, fields: CompletionRequest) -> Iterator[list[int]]:
    """One at a time, so that the first prompt that is refused spares us the rest."""
    for prompt in fields.prompts:
        if isinstance(prompt, str):
            yield model.encode_prompt(prompt, fields.add_special_tokens, param="prompt")
        else:
            yield prompt


class CompletionWriter:
    """Writes deltas as completions' choices. With `echo`, a choice's first delta also carries its prompt."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, fields: CompletionRequest, generation: Generation) -> None:
        self.fields = fields
        self.tokenizer = generation.model.text.tokenizer
        # These three lists go by prompt. The last is empty unless the prompts are scored.
        self.first_choices = generation.first_choices
        self.prompt_texts = [self._text_of(prompt) for prompt in fields.prompts]
        self.prompt_offsets = [
            self._token_offsets(choice.request.prompt, text)
            for choice, text in zip(self.first_choices, self.prompt_texts, strict=True)
            if choice.request.score_prompt
        ]
        self.started: set[int] = set()  # the choices of which something has been written
        self.held_back: dict[int, list[Delta]] = {}  # by the choice that they wait for

    def whole(self, delta: Delta) -> Json:
        prompt_index = delta.index // self.fields.n
        echoes = self.fields.echo and delta.index not in self.started
        self.started.add(delta.index)
        text = delta.text
        if echoes:
            text = self.prompt_texts[prompt_index] + text
        logprobs = None
        if self.fields.logprobs is not None:
            logprobs = self._logprobs(prompt_index, delta.scored, echoes)
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def chunks(self, delta: Delta) -> list[Json]:
        # Only a prompt's first choice scores it, so the others wait for that one to start.
        first = self.first_choices[delta.index // self.fields.n]
        if first.request.score_prompt and delta.index != first.index and first.index not in self.started:
            self.held_back.setdefault(first.index, []).append(delta)
            return []
        has_news = delta.text or delta.scored or delta.finish or delta.index not in self.started
        if not has_news:
            return []
        released = self.held_back.pop(delta.index, [])
        return [self.whole(ready) for ready in [delta, *released]]

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def _token_offsets(self, tokens: list[int], text: str) -> list[int]:
        """Where each of a prompt's tokens starts in its text."""
        detokenizer = Detokenizer(self.tokenizer, starts_text=not text.startswith(" "))
        offsets = []
        offset = 0
        for token in tokens:
            offsets.append(min(offset, len(text)))
            offset += len(detokenizer.add(token))
            # A control token decodes to nothing, but takes room if the prompt spells it out.
            if token in self.tokenizer.control_ids:
                name = self._token_name(token)
                if text.startswith(name, offset):
                    offset += len(name)
        return offsets

    def _logprobs(self, prompt_index: int, generated: list[Scored], echoes: bool) -> Json:
        """Four parallel lists, with an entry for each token: the prompt's if it `echoes`, then the generated."""
        first_choice = self.first_choices[prompt_index]
        echoed = first_choice.request.prompt if echoes else []
        prompt_length = len(self.prompt_texts[prompt_index])

        def scored_at(position: int) -> Scored:
            if position >= len(echoed):
                token, score, offset = generated[position - len(echoed)]
                return Scored(token, score, prompt_length + offset)
            # Nothing predicts the first token, so the prompt's scores start at the second.
            score = Score(first_choice.prompt_scores[position - 1]) if position > 0 else None
            return Scored(echoed[position], score, self.prompt_offsets[prompt_index][position])

        def column(convert: Callable[[Scored], object]) -> LazyList:
            positions = range(len(echoed) + len(generated))
            return LazyList(positions, lambda position: convert(scored_at(position)))

        return {
            "tokens": column(lambda scored: self._token_name(scored.token)),
            "token_logprobs": column(lambda scored: scored.score.logprob if scored.score else None),
            "top_logprobs": column(self._top_logprobs),
            "text_offset": column(lambda scored: scored.offset),
        }

    def _top_logprobs(self, scored: Scored) -> dict[str, float] | None:
        """The likeliest tokens, and the one that was chosen even if it is not among them."""
        if not scored.score:
            return None
        top = {self._token_name(token): logprob for token, logprob in scored.score.top}
        top[self._token_name(scored.token)] = scored.score.logprob
        return top

    def _token_name(self, token: int) -> str:
        return token_name(self.tokenizer.bytes_of(token))
