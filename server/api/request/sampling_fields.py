"""The fields that say how to sample and when to stop, which the generating routes share."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from ....model.batch import MAX_BIASES
from ..limits import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from . import foreign_fields
from .fields import Json, Schema, TokenIds, Unsupported


def check_bias_count(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"at most {MAX_BIASES} tokens can be biased")
    return biases


Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[int, Bias], BeforeValidator(check_bias_count)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]


class SamplingFields(Schema):
    """A field left out takes the model's default, else OpenAI's."""

    unsupported: ClassVar[Unsupported] = foreign_fields.UNSUPPORTED_IN_GENERATION
    max_tokens_name: ClassVar[str] = "max_tokens"  # what the route calls its limit on tokens

    model: str | None = None
    stream: bool = False
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Biases = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOPS)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False

    @classmethod
    def resolve_aliases(cls, fields: Json) -> Json:
        return foreign_fields.in_our_names(fields, cls.max_tokens_name)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoiceFields(SamplingFields):
    """What chat and completions share, and Responses lacks."""

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
