"""The fields that chat and Responses share: text content, tools, tool calls and output formats."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from ..errors import ApiError
from ..limits import MAX_MESSAGES
from .fields import Json, Schema

ToolMode = Literal["auto", "none", "required"]
Effort = Annotated[str, Field(max_length=100)]  # of reasoning; the template decides what each word means
Budget = Annotated[int, Field(ge=0)]  # of tokens, for reasoning


class TextPart(Schema):
    type: str
    text: str

    @classmethod
    def resolve_aliases(cls, fields: Json) -> Json:
        if fields.get("type") == "refusal":
            return {"type": "text", "text": fields.get("refusal")}
        return fields

    @field_validator("type")
    @classmethod
    def check_is_text(cls, part_type: str) -> str:
        if part_type not in ("text", "input_text", "output_text"):
            raise ValueError("only text parts are supported, not images, audio or files")
        return part_type


Content = str | Annotated[list[TextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content)


# A tool that the model may call.
class Function(Schema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, exclude=True)  # the model is not shown it

    def for_template(self) -> Json:
        # Responses' tools have a `type` beside their other fields, where templates do not expect one.
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


# A call that the model made in an earlier turn.
class Invocation(Schema):
    name: str
    arguments: str | Json = "{}"

    def for_template(self, call_id: str) -> Json:
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class OutputFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given_schema: Json | None = Field(default=None, alias="schema")  # pydantic has a `schema` of its own
    strict: bool | None = None

    def content_schema(self, param: str) -> Json | None:
        """The JSON schema that the reply's content must match, or None for free text."""
        if self.type == "text":
            return None
        if self.given_schema is not None:
            return self.given_schema
        if self.type == "json_object":
            return {"type": "object"}
        raise ApiError(f"'{param}' has the type json_schema, but no schema.", param)
