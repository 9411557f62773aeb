"""The fields that the generating routes share."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import to_json

from ....model.batch import MAX_BIASES
from ..errors import ApiError
from ..limits import MAX_CHOICES, MAX_FREE_FORM_BYTES, MAX_STOP_LENGTH, MAX_STOPS
from . import foreign_fields

Json = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Schema(BaseModel):
    """null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Known fields that would change the answer and are not implemented, each with the values that would not.
    unsupported: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in [None, *harmless]:
                raise ApiError(f"'{name}' is not supported.", name, "unsupported_parameter")
        return cls.respell({name: value for name, value in fields.items() if value is not None})

    @classmethod
    def respell(cls, fields: Json) -> Json:
        """Put fields that clients send under other names into ours."""
        return fields


def small(value: Json) -> Json:
    if len(to_json(value)) > MAX_FREE_FORM_BYTES:
        raise ValueError(f"it is over {MAX_FREE_FORM_BYTES >> 10} KiB")
    return value


FreeForm = Annotated[Json, AfterValidator(small)]


def few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"at most {MAX_BIASES} tokens can be biased")
    return biases


class SamplingFields(Schema):
    """A field left out takes the model's default, else OpenAI's."""

    unsupported: ClassVar[dict[str, list[Any]]] = foreign_fields.GENERATING
    limit_name: ClassVar[str] = "max_tokens"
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
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(few_biases)] = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOPS)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False

    @classmethod
    def respell(cls, fields: Json) -> Json:
        return foreign_fields.in_our_names(fields, cls.limit_name)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoiceFields(SamplingFields):
    """What chat and completions share, and Responses lacks."""

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stream_options: StreamOptions = StreamOptions()

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
