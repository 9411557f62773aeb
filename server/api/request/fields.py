"""The base of every request's schema, and the types of field that several routes use.

A schema's docstring goes into the OpenAPI document, so notes for maintainers are comments.
"""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import to_json

from ..errors import ApiError
from ..limits import KIB, MAX_FREE_FORM_BYTES

Json = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
# Known fields that would change the answer and are not implemented, each with the values at which it does nothing.
Unsupported = dict[str, list[Any]]


class Schema(BaseModel):
    """null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def normalize_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields  # pydantic will refuse it, unless it is a Schema already
        for name, harmless_values in cls.unsupported.items():
            value = fields.get(name)
            if value is not None and value not in harmless_values:
                raise ApiError(f"'{name}' is not supported.", name, code="unsupported_parameter")
        without_nulls = {name: value for name, value in fields.items() if value is not None}
        return cls.resolve_aliases(without_nulls)

    @classmethod
    def resolve_aliases(cls, fields: Json) -> Json:
        """Override this to accept fields that clients send under other names or in other shapes."""
        return fields


def check_free_form_size(value: Json) -> Json:
    if len(to_json(value)) > MAX_FREE_FORM_BYTES:
        raise ValueError(f"it is over {MAX_FREE_FORM_BYTES // KIB} KiB")
    return value


FreeForm = Annotated[Json, AfterValidator(check_free_form_size)]
