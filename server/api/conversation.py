"""From messages, tools and an output format to a Generation. Chat and Responses both come through here."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, field_validator

from redpoll.server.api.call import Call
from redpoll.server.api.errors import ApiError
from redpoll.server.api.generation import Generation, Job
from redpoll.server.api.limits import MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_SCHEMA_OBJECTS
from redpoll.server.api.schemas import Json, SamplingFields, Schema
from redpoll.server.api.served import ServedModel
from redpoll.server.engine.grammar import find_fault
from redpoll.server.text.form import ReplyForm, reasoning_after
from redpoll.server.text.grammar import write_grammar
from redpoll.server.text.json_schema import measure
from redpoll.server.text.template import TemplateRefusal

ToolMode = Literal["auto", "none", "required"]


class TextPart(Schema):
    type: str
    text: str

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


class Invocation(Schema):
    name: str
    arguments: str | Json = "{}"

    def for_template(self, call_id: str) -> Json:
        arguments = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # templates expect an object, but a cut-off call stays text
                parsed = json.loads(arguments or "{}")
                json.dumps(parsed, ensure_ascii=False).encode()  # raises on a lone surrogate, as a tokenizer would
                arguments = parsed
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


class OutputFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(default=None, alias="schema")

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
        self._check_sizes()
        tools = [
            {"type": "function", "function": each.model_dump(exclude={"type"}, exclude_none=True)}
            for each in self.functions
        ]
        variables = {"enable_thinking": self.effort != "none", "reasoning_effort": self.effort} if self.effort else {}
        try:
            text = template.render(self.messages, tools if callable_tools else [], variables | self.template_variables)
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
        )
        job = Job([prompt], param, self.max_tokens, None, self.top_logprobs, form=form, stops=template.stops)
        job.grammar = self._grammar(form, model, fields)
        if self.prediction:
            job.prediction = model.text.tokenizer.encode(self.prediction[: 8 * model.loaded.capacity.max_context])
        return Generation(model, fields, job, call)

    def _callable_tools(self) -> dict[str, Json]:
        tools = {}
        for function in self.functions:
            schema = {"type": "object"} | (function.parameters or {})
            if function.name in tools or schema["type"] != "object":
                raise ApiError("Each tool needs a name of its own, and parameters of the type object.", "tools")
            takes_nothing = not schema.get("properties") and schema.keys() <= {"type", "properties", "title"}
            tools[function.name] = schema | {"additionalProperties": False} if takes_nothing else schema
        if self.allowed_tools is not None:
            if not tools.keys() >= set(self.allowed_tools):
                raise ApiError("'tool_choice' names a tool that is not in 'tools'.", "tool_choice")
            tools = {name: tools[name] for name in self.allowed_tools}
        if self.tool_mode == "required" and not tools:
            raise ApiError("'tool_choice' requires a call, but there are no tools.", "tool_choice")
        return {} if self.tool_mode == "none" else tools

    def _check_sizes(self) -> None:
        parameters = [each.parameters for each in self.functions]
        for param, schemas in [(self.params[1], [self.schema]), ("tools", parameters)]:
            if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
                raise ApiError(f"The schemas in '{param}' are over {MAX_SCHEMA_BYTES >> 10} KiB.", param)
            depth, count = measure(schemas)
            if count > MAX_SCHEMA_OBJECTS:
                raise ApiError(f"The schemas in '{param}' hold over {MAX_SCHEMA_OBJECTS} objects.", param)
            if depth - 1 > MAX_SCHEMA_DEPTH:
                raise ApiError(f"A schema in '{param}' nests more than {MAX_SCHEMA_DEPTH} levels deep.", param)

    def _grammar(self, form: ReplyForm, model: ServedModel, fields: SamplingFields) -> str | None:
        grammar = write_grammar(form, model.text.tokenizer)
        if grammar and fields.min_tokens:
            raise ApiError("'min_tokens' cannot be combined with tools or a JSON format.", "min_tokens")
        if grammar and (fault := find_fault(grammar)):
            alone = write_grammar(ReplyForm(schema=form.schema), model.text.tokenizer)
            param = self.params[1] if alone and find_fault(alone) else "tools"
            reason = re.sub(r"^at \d+\(\d+\): ", "", fault.splitlines()[0])[:200]
            raise ApiError(f"A schema in '{param}' cannot be enforced: {reason}", param)
        return grammar
