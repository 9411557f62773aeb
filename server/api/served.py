"""The models on this port, and how a route finds the one that a request names."""

import time
from dataclasses import dataclass, field

from fastapi import Request

from redpoll.server.api.errors import ApiError
from redpoll.server.channel import Loaded
from redpoll.server.link import EngineLink
from redpoll.server.text.profile import TextProfile

LONG_TEXT = 1 << 18  # characters


@dataclass
class ServedModel:
    names: list[str]  # its own, then its aliases
    text: TextProfile
    engine: EngineLink
    max_requests: int
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def loaded(self) -> Loaded:
        return self.engine.loaded

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Tokenize a prompt. One far past the context is refused by its start, which bounds the work."""
        encode, context = self.text.tokenizer.encode, self.loaded.capacity.max_context
        size = max(LONG_TEXT, 8 * context)
        while size < len(text):
            if (count := len(encode(text[:size]))) > context + 100:  # the cut itself may add a few tokens
                raise self.too_long(f"the prompt alone has over {count - 100} tokens", param)
            size *= 2
        return encode(text, add_special_tokens)

    def too_long(self, request_size: str, param: str) -> ApiError:
        # LiteLLM matches on these words.
        message = f"This model's maximum context length is {self.loaded.capacity.max_context} tokens"
        return ApiError(f"{message}. However, {request_size}.", param, "context_length_exceeded")

    def check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.loaded.vocab_size:
            raise ApiError(f"'{param}' has a token id outside 0 to {self.loaded.vocab_size - 1}.", param)


def served_models(request: Request) -> list[ServedModel]:
    return request.app.state.models


def find_served(request: Request, name: str | None) -> ServedModel:
    models = served_models(request)
    if not name and len(models) == 1:
        return models[0]
    for model in models:
        if name in model.names:
            return model
    names = ", ".join(name for model in models for name in model.names)
    message = f"That model is not served here; these are: {names}. Start the server with --alias to add a name."
    raise ApiError(message, "model", "model_not_found", 404)
