"""The models on this port, and how a route finds the one that a request names."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import Request

from ...model.batch import Task
from ..ipc.link import EngineLink
from ..ipc.messages import Loaded
from ..text.profile import TextProfile
from .errors import ApiError, busy
from .limits import CHARACTERS_PER_TOKEN, CHOICES_PER_REQUEST, LONG_TEXT

CUT_SLACK = 100  # cutting a text short may itself add a few tokens
ROUTES = {
    "generate": "/v1/chat/completions, /v1/completions and /v1/responses",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


@dataclass
class ServedModel:
    index: int
    names: list[str]  # its own, then its aliases
    text: TextProfile
    engine: EngineLink
    max_requests: int
    truncates: bool  # inputs to embed or rank, unless a request says otherwise
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def loaded(self) -> Loaded:
        return self.engine.loaded[self.index]

    @property
    def max_characters(self) -> int:
        """Far more than real text needs. A tokenizer's time and memory go by characters, however few the tokens."""
        return max(LONG_TEXT, CHARACTERS_PER_TOKEN * self.loaded.capacity.max_context)

    def check_characters(self, count: int, param: str) -> None:
        if count > self.max_characters:
            raise self.too_long(f"the prompt alone has over {self.max_characters} characters", param)

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Tokenize a prompt. One far past the context is refused by its start, which bounds the work."""
        tokens, is_whole = self.read_start(
            len(text), lambda size: self.text.tokenizer.encode(text[:size], add_special_tokens)
        )
        if not is_whole:
            if len(tokens) <= self.loaded.capacity.max_context + CUT_SLACK:
                self.check_characters(len(text), param)
            raise self.too_long(f"the prompt alone has over {len(tokens) - CUT_SLACK} tokens", param)
        return tokens

    def read_start(self, length: int, encode: Callable[[int], list[int]]) -> tuple[list[int], bool]:
        """Encode more and more of a text, until it ends or is plainly too long. Say whether it ended."""
        context = self.loaded.capacity.max_context
        size = 8 * (context + CUT_SLACK)
        while len(tokens := encode(size)) <= context + CUT_SLACK and size < min(length, self.max_characters):
            size = min(4 * size, self.max_characters)
        return tokens, size >= length

    def check_room(self, num_choices: int) -> None:
        """Only large requests are turned away for the queue's length in choices."""
        queued = len(self.engine.listeners)
        if num_choices > CHOICES_PER_REQUEST and queued + CHOICES_PER_REQUEST > CHOICES_PER_REQUEST * self.max_requests:
            raise busy()

    def too_long(self, request_size: str, param: str) -> ApiError:
        # LiteLLM matches on these words.
        message = f"This model's maximum context length is {self.loaded.capacity.max_context} tokens"
        return ApiError(f"{message}. However, {request_size}.", param, "context_length_exceeded")

    def check_ids(self, tokens: list[int], param: str, hint: str = "") -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.loaded.vocab_size:
            raise ApiError(f"'{param}' has a token id outside 0 to {self.loaded.vocab_size - 1}.{hint}", param)


def served_models(request: Request) -> list[ServedModel]:
    return request.app.state.models


def find_served(request: Request, name: str | None, task: Task | None = None) -> ServedModel:
    """With no name, the first model that can do the task."""
    models = served_models(request)
    named = [model for model in models if not name or name in model.names]
    for model in named:
        if task in (None, model.loaded.task):
            request.scope["call"].notes["model"] = name or model.names[0]
            return model
    if named:
        raise ApiError(f"{named[0].names[0]} does not serve this route, but {ROUTES[named[0].loaded.task]}.", "model")
    names = ", ".join(name for model in models for name in model.names)
    message = f"That model is not served here; these are: {names}. Start the server with --alias to add a name."
    raise ApiError(message, "model", "model_not_found", 404)
