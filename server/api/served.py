"""The models on this port, and how a route finds the one that a request names."""

import time
from dataclasses import dataclass, field

from fastapi import Request

from redpoll.model.batch import Task
from redpoll.server.api.errors import ApiError, busy
from redpoll.server.api.limits import CHOICES_PER_REQUEST
from redpoll.server.channel import Loaded
from redpoll.server.link import EngineLink
from redpoll.server.text.profile import TextProfile

LONG_TEXT = 1 << 18  # characters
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
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def loaded(self) -> Loaded:
        return self.engine.loaded[self.index]

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Tokenize a prompt. One far past the context is refused by its start, which bounds the work."""
        encode, context = self.text.tokenizer.encode, self.loaded.capacity.max_context
        size = max(LONG_TEXT, 8 * context)
        while size < len(text):
            if (count := len(encode(text[:size]))) > context + 100:  # the cut itself may add a few tokens
                raise self.too_long(f"the prompt alone has over {count - 100} tokens", param)
            size *= 2
        return encode(text, add_special_tokens)

    def encode_start(self, text: str) -> list[int]:
        """An encoder's text: all its tokens, or at least more than the context holds."""
        text = text.lower() if self.text.pooling.lowers_case else text
        context = self.loaded.capacity.max_context
        size = 16 * context
        while len(tokens := self.text.tokenizer.encode(text[:size])) <= context + 100 and size < len(text):
            size *= 2
        return tokens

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
            return model
    if named:
        raise ApiError(f"{named[0].names[0]} does not serve this route, but {ROUTES[named[0].loaded.task]}.", "model")
    names = ", ".join(name for model in models for name in model.names)
    message = f"That model is not served here; these are: {names}. Start the server with --alias to add a name."
    raise ApiError(message, "model", "model_not_found", 404)
