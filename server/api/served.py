"""The models on this port, the limits that each puts on a request, and how a route finds the one that is named."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fastapi import Request

from ...model.batch import Task
from ..ipc.link import EngineLink
from ..ipc.messages import Loaded
from ..text.profile import TextProfile
from .errors import ApiError, busy
from .limits import CHARACTERS_ALWAYS_ALLOWED, CHOICES_PER_REQUEST, MAX_CHARACTERS_PER_TOKEN
from .record import record_of

AMPLE_CHARACTERS_PER_TOKEN = 8  # about twice what prose has
CUT_SLACK = 100  # cutting a text short may itself add a few tokens
CUT_GROWTH = 4  # how much more of a text each further attempt tokenizes
ROUTES_BY_TASK = {
    "generate": "/v1/chat/completions, /v1/completions and /v1/responses",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class Tokenized(NamedTuple):
    tokens: list[int]
    is_whole: bool  # if not, the text is too long, and the tokens are those of a part of it


@dataclass
class ServedModel:
    index: int  # among the engine's models
    names: list[str]  # its own, then its aliases
    text: TextProfile
    engine: EngineLink
    max_requests: int
    truncates: bool  # inputs to embed or rank, unless a request says otherwise
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def loaded(self) -> Loaded:
        return self.engine.loaded[self.index]

    @property
    def max_context(self) -> int:
        return self.loaded.capacity.max_context

    @property
    def max_characters(self) -> int:
        """Far more than real text needs. A tokenizer's time and memory go by characters, however few the tokens."""
        return max(CHARACTERS_ALWAYS_ALLOWED, MAX_CHARACTERS_PER_TOKEN * self.max_context)

    def encode_prompt(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Tokenize a prompt. One that is far past the context is refused without tokenizing all of it."""

        def encode_start(num_characters: int) -> list[int]:
            return self.text.tokenizer.encode(text[:num_characters], add_special_tokens)

        tokens, is_whole = self.encode_bounded(len(text), encode_start)
        if is_whole:
            return tokens
        if len(tokens) <= self.max_context + CUT_SLACK:  # so it was the limit on characters that stopped it
            self.check_characters(len(text), param)
        raise self.too_long(f"the prompt alone has over {len(tokens) - CUT_SLACK} tokens", param)

    def encode_bounded(self, text_length: int, encode_part: Callable[[int], list[int]]) -> Tokenized:
        """Tokenize more and more of a text, until it ends or is plainly too long.

        `encode_part` tokenizes as many of the text's characters as it is told to.
        """
        max_tokens = self.max_context + CUT_SLACK
        max_characters = min(text_length, self.max_characters)
        num_characters = AMPLE_CHARACTERS_PER_TOKEN * max_tokens
        while True:
            tokens = encode_part(num_characters)
            if len(tokens) > max_tokens or num_characters >= max_characters:
                return Tokenized(tokens, is_whole=num_characters >= text_length)
            num_characters = min(CUT_GROWTH * num_characters, self.max_characters)

    def check_characters(self, count: int, param: str) -> None:
        if count > self.max_characters:
            raise self.too_long(f"the prompt alone has over {self.max_characters} characters", param)

    def check_ids(self, tokens: list[int], param: str, hint: str = "") -> None:
        vocab_size = self.loaded.vocab_size
        if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise ApiError(f"'{param}' has a token id outside 0 to {vocab_size - 1}.{hint}", param)

    def check_queue_room(self, num_choices: int) -> None:
        """Turn away a request with many choices, or inputs, while the engine's queue is full. Small ones always fit."""
        if num_choices <= CHOICES_PER_REQUEST:
            return
        num_queued = len(self.engine.listeners)
        if num_queued + CHOICES_PER_REQUEST > CHOICES_PER_REQUEST * self.max_requests:
            raise busy()

    def too_long(self, reason: str, param: str) -> ApiError:
        # LiteLLM matches on these words.
        message = f"This model's maximum context length is {self.max_context} tokens. However, {reason}."
        return ApiError(message, param, code="context_length_exceeded")


def served_models(request: Request) -> list[ServedModel]:
    return request.app.state.models


def find_served(request: Request, name: str | None, task: Task | None = None) -> ServedModel:
    """The model with this name, or with no name the first that can do the task. It is noted for the log."""
    models = served_models(request)
    candidates = [model for model in models if not name or name in model.names]
    if not candidates:
        raise model_not_found(models)
    for model in candidates:
        if task is None or task == model.loaded.task:
            record_of(request).log_fields["model"] = name or model.name
            return model
    first = candidates[0]
    raise ApiError(f"{first.name} does not serve this route, but {ROUTES_BY_TASK[first.loaded.task]}.", "model")


def model_not_found(models: list[ServedModel]) -> ApiError:
    names = ", ".join(name for model in models for name in model.names)
    message = f"That model is not served here; these are: {names}. Start the server with --alias to add a name."
    return ApiError(message, "model", code="model_not_found", status=404)
