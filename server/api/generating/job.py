"""What a route wants generated, and the engine requests that it comes to."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...engine.protocol import ReasoningBudget, Request, Sampling
from ...text.form import ReplyForm
from ...text.generation_config import SAMPLING_DEFAULTS
from ..errors import ApiError
from ..request.sampling_fields import SamplingFields
from ..served import ServedModel

SEED_BITS = 63


@dataclass(kw_only=True)
class Job:
    """What a route works out from its own fields. The rest is in the SamplingFields, which all routes share."""

    prompts: Iterable[list[int]]
    prompt_param: str  # the field that they came from
    max_tokens: int | None
    default_max_tokens: int | None = None  # None leaves it to the model, which may run to the end of the context
    top_logprobs: int | None = None  # None asks for no logprobs at all
    score_prompt: bool = False
    form: ReplyForm | None = None  # None continues the prompt as plain text
    grammar: str | None = None
    fallback_grammar: str | None = None
    reasoning_budget: ReasoningBudget | None = None
    stops: list[str] = field(default_factory=list)
    prediction: list[int] = field(default_factory=list)


def build_requests(model: ServedModel, fields: SamplingFields, job: Job, tenant: int) -> list[Request]:
    """Validate a job, and make a request for each choice: the first prompt's `n`, then the next prompt's."""
    end_tokens = choose_end_tokens(model, fields)
    sampling = choose_sampling(model, fields, job.top_logprobs)
    decoder_start = model.loaded.start_token  # only an encoder-decoder model has one
    if decoder_start is not None and job.score_prompt:
        raise ApiError("'echo' cannot score the prompt of an encoder-decoder model.", "echo")

    group = next(model.engine.ids)
    requests = []
    for given in job.prompts:
        prompt = list(given or model.text.empty_prompt)
        num_encoder_tokens = 0
        if decoder_start is not None:
            num_encoder_tokens = len(prompt)
            prompt.append(decoder_start)
        max_tokens = choose_max_tokens(model, job, len(prompt), fields.min_tokens)
        model.check_ids(prompt, job.prompt_param)
        bans = model.text.generation.bans(len(prompt) - num_encoder_tokens)
        for choice in range(fields.n):
            request = Request(
                id=next(model.engine.ids),
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling,
                model=model.index,
                num_input=num_encoder_tokens,
                group=group,
                tenant=tenant,
                choice=choice,
                end_tokens=end_tokens,
                min_tokens=fields.min_tokens,
                score_prompt=job.score_prompt and choice == 0,  # the others would get the same scores
                grammar=job.grammar,
                fallback_grammar=job.fallback_grammar,
                reasoning_budget=job.reasoning_budget,
                bans=bans,
                prediction=job.prediction,
            )
            requests.append(request)
    return requests


def choose_end_tokens(model: ServedModel, fields: SamplingFields) -> frozenset[int]:
    model.check_ids(fields.stop_token_ids, "stop_token_ids")
    asked = frozenset(fields.stop_token_ids)
    return asked if fields.ignore_eos else asked.union(model.text.end_tokens)


def choose_sampling(model: ServedModel, fields: SamplingFields, top_logprobs: int | None) -> Sampling:
    model.check_ids(list(fields.logit_bias), "logit_bias")
    settings = dict(model.text.defaults)
    for name in SAMPLING_DEFAULTS:
        value = getattr(fields, name)
        if value is not None:
            settings[name] = value
    settings["top_k"] = max(settings.get("top_k", 0), 0)  # -1 and 0 both switch it off
    if top_logprobs is not None:
        top_logprobs = min(top_logprobs, model.loaded.vocab_size)
    return Sampling(
        **settings,
        seed=secrets.randbits(SEED_BITS) if fields.seed is None else fields.seed,
        frequency_penalty=fields.frequency_penalty,
        presence_penalty=fields.presence_penalty,
        logit_bias=fields.logit_bias,
        top_logprobs=top_logprobs,
    )


def choose_max_tokens(model: ServedModel, job: Job, prompt_length: int, min_tokens: int) -> int:
    """A limit that was asked for must fit in the context. A default one is cut to fit."""
    room = model.max_context - prompt_length
    needed = max(min_tokens, 1) if job.max_tokens is None else job.max_tokens
    if needed > room:
        sizes = f"{prompt_length + needed} tokens ({prompt_length} in the prompt, {needed} for the completion)"
        raise model.too_long(f"you requested {sizes}", job.prompt_param)
    if min_tokens > needed:
        raise ApiError("'min_tokens' is more than the limit on tokens.", "min_tokens")
    if job.max_tokens is not None:
        return job.max_tokens
    default = job.default_max_tokens or model.text.generation.max_new_tokens or room
    return min(max(default, needed), room)
