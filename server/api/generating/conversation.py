"""From messages, tools and an output format to a Generation. Chat and Responses both come through here."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json, to_json

from ...text.form import ReplyForm, reasoning_after
from ...text.json_schema import takes_no_keys, types_of
from ...text.template import TemplateRefusal
from ..errors import ApiError
from ..limits import MAX_MESSAGES
from ..middleware.request_log import Call
from ..request.body import check_counts
from ..request.fields import Json, SamplingFields, Schema
from ..served import ServedModel
from .generation import Generation, Job
from .grammars import check_sizes, choose_grammars

ToolMode = Literal["auto", "none", "required"]
Effort = Annotated[str, Field(max_length=100)]


class TextPart(Schema):
    type: str
    text: str

    @classmethod
    def respell(cls, fields: Json) -> Json:
        return {"type": "text", "text": fields.get("refusal")} if fields.get("type") == "refusal" else fields

    @field_validator("type")
    @classmethod
    def only_text(cls, kind: str) -> str:
        if kind not in ("text", "input_text", "output_text"):
            raise ValueError("only text parts are supported, not images, audio or files")
        return kind


Content = str | Annotated[list[TextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Function(Schema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, exclude=True)


class Invocation(Schema):
    name: str
    arguments: str | Json = "{}"

    def for_template(self, call_id: str) -> Json:
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def with_parsed_calls(message: Json) -> Json:
    """Templates expect a call's arguments as an object, but those of one that was cut off stay text."""

    def parsed(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            with suppress(ValueError):
                check_counts(encoded := arguments.encode() or b"{}")
                arguments = from_json(encoded)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(parsed, message["tool_calls"]))} if "tool_calls" in message else message


class OutputFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def content_schema(self, param: str) -> Json | None:
        if self.type == "json_schema" and self.given is None:
            raise ApiError(f"'{param}' has the type json_schema, but no schema.", param)
        if self.type == "json_object" and self.given is None:
            return {"type": "object"}
        return None if self.type == "text" else self.given


@dataclass
class Conversation:
    messages: list[Json]  # as templates take them
    max_tokens: int | None
    top_logprobs: int | None
    schema: Json | None
    is_strict: bool
    functions: list[Function]
    tool_mode: ToolMode
    allowed_tools: list[str] | None  # None allows all
    parallel: bool
    prediction: str = ""
    effort: str | None = None
    template_variables: Json = field(default_factory=dict)
    params: tuple[str, str] = "messages", "response_format"  # what the route calls the messages and the format

    def start(self, model: ServedModel, fields: SamplingFields, call: Call) -> Generation:
        """Render, tokenize and check the grammar. This can take a while, so call it off the event loop."""
        template, param, callable_tools = model.text.template, self.params[0], self._callable_tools()
        check_sizes([self.schema], self.params[1])
        check_sizes([each.parameters for each in self.functions], "tools")
        tools = [
            {"type": "function", "function": each.model_dump(exclude={"type"}, exclude_none=True)}
            for each in self.functions
        ]
        model.check_characters(len(to_json([self.messages, tools]).decode()), param)
        variables = {"enable_thinking": self.effort != "none", "reasoning_effort": self.effort} if self.effort else {}
        messages = list(map(with_parsed_calls, self.messages))
        try:
            text = template.render(messages, tools if callable_tools else [], variables | self.template_variables)
        except TemplateRefusal as error:
            raise ApiError(f"The model's chat template refused these messages: {error}", param) from None
        prompt = model.encode(text, template.is_plain, param)
        form = ReplyForm(
            reasoning=reasoning_after(text) if template.reasons else "no",
            schema=self.schema,
            tools=callable_tools,
            tool_format=template.tool_format,
            must_call=self.tool_mode == "required",
            parallel=self.parallel,
            is_strict=self.is_strict,
            strict_tools=frozenset(each.name for each in self.functions if each.strict),
        )
        job = Job([prompt], param, self.max_tokens, None, self.top_logprobs, form=form, stops=template.stops)
        job.grammar, job.fallback_grammar = choose_grammars(form, model.text.tokenizer, self.params[1])
        if job.grammar and fields.min_tokens:
            raise ApiError("'min_tokens' cannot be combined with tools or a JSON format.", "min_tokens")
        if self.prediction:
            context = model.loaded.capacity.max_context
            job.prediction = model.text.tokenizer.encode(self.prediction[: 8 * context])[:context]
        return Generation(model, fields, job, call)

    def _callable_tools(self) -> dict[str, Json]:
        tools = {}
        for function in self.functions:
            schema = {"type": "object"} | (function.parameters or {})
            if function.name in tools or "object" not in types_of(schema):
                raise ApiError("Each tool needs a name of its own, and parameters of the type object.", "tools")
            schema["type"] = "object"
            tools[function.name] = schema | {"additionalProperties": False} if takes_no_keys(schema) else schema
        if self.allowed_tools is not None:
            if not tools.keys() >= set(self.allowed_tools):
                raise ApiError("'tool_choice' names a tool that is not in 'tools'.", "tool_choice")
            tools = {name: tools[name] for name in self.allowed_tools}
        if self.tool_mode == "required" and not tools:
            raise ApiError("'tool_choice' requires a call, but there are no tools.", "tool_choice")
        return {} if self.tool_mode == "none" else tools
