"""A chat request, and how it becomes a Conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from .....model.batch import MAX_TOP_LOGPROBS
from ...errors import ApiError
from ...generating.conversation import Conversation
from ...limits import MAX_MESSAGES, MAX_TOOLS
from ...request.conversation_fields import (
    Budget,
    Content,
    Effort,
    Function,
    Invocation,
    OutputFormat,
    ToolMode,
    text_of,
)
from ...request.fields import FreeForm, Json, Schema, Unsupported
from ...request.foreign_fields import refuse
from ...request.sampling_fields import ChoiceFields

# Other names for a message's fields, each with ours.
MESSAGE_ALIASES = {"reasoning": "reasoning_content", "thinking": "reasoning_content", "refusal": "content"}


class ToolCall(Schema):
    id: str = ""
    function: Invocation


class Message(Schema):
    unsupported: ClassVar[Unsupported] = refuse("function_call", "audio")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    tool_call_id: str | None = None

    @classmethod
    def resolve_aliases(cls, fields: Json) -> Json:
        resolved = dict(fields)
        for alias, name in MESSAGE_ALIASES.items():
            if isinstance(fields.get(alias), str) and not fields.get(name):
                resolved[name] = fields[alias]
        return resolved

    def for_template(self) -> Json:
        message: Json = {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content),
            **self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True),
        }
        if self.tool_calls:
            message["tool_calls"] = [call.function.for_template(call.id) for call in self.tool_calls]
        return message


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(Schema):
    allowed_tools: AllowedTools


class ResponseFormat(OutputFormat):
    json_schema: OutputFormat = OutputFormat()

    def flattened(self) -> OutputFormat:
        """OpenAI nests the schema under `json_schema`. Other servers take it beside `type`, and so do we."""
        nested = self.json_schema
        if nested.given_schema is None:
            return self
        return self.model_copy(update={"given_schema": nested.given_schema, "strict": nested.strict or self.strict})


class Prediction(Schema):
    content: Content = ""


class ChatRequest(ChoiceFields):
    unsupported: ClassVar[Unsupported] = {
        **ChoiceFields.unsupported,
        **refuse("audio", "web_search_options", "moderation", "chat_template"),
        **refuse("echo", "continue_final_message", unless=[False]),
        **refuse("add_generation_prompt", unless=[True]),
        **refuse("functions", unless=[[]]),
        **refuse("function_call", unless=["none", "auto"]),
        **refuse("modalities", unless=[["text"]]),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()
    tools: Tools = []
    tool_choice: ToolMode | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction = Prediction()
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: FreeForm = {}

    @classmethod
    def resolve_aliases(cls, fields: Json) -> Json:
        foreign = {
            "reasoning_effort": foreign_effort(fields),
            "thinking_token_budget": foreign_reasoning(fields, "max_tokens"),
        }
        return foreign | super().resolve_aliases(fields)

    @property
    def tool_mode(self) -> ToolMode:
        if isinstance(self.tool_choice, Tool):
            return "required"
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode
        return self.tool_choice

    @property
    def allowed_tool_names(self) -> list[str] | None:
        if isinstance(self.tool_choice, Tool):
            return [self.tool_choice.function.name]
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return [tool.function.name for tool in self.tool_choice.allowed_tools.tools]
        return None

    def to_conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        output_format = self.response_format.flattened()
        forces_one_call = isinstance(self.tool_choice, Tool)
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            max_tokens=self.token_limit,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            content_schema=output_format.content_schema("response_format"),
            is_strict=bool(output_format.strict),
            functions=[tool.function for tool in self.tools],
            tool_mode=self.tool_mode,
            allowed_tools=self.allowed_tool_names,
            parallel_calls=self.parallel_tool_calls and not forces_one_call,
            prediction=text_of(self.prediction.content),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.thinking_token_budget,
            template_variables=self.chat_template_kwargs,
            messages_param="messages",
            format_param="response_format",
        )


def foreign_effort(fields: Json) -> object:
    """The reasoning effort, if it was asked for as other servers take it."""
    if fields.get("think") is False or fields.get("enable_thinking") is False:
        return "none"
    return foreign_reasoning(fields, "effort")


def foreign_reasoning(fields: Json, key: str) -> object:
    """A field of the `reasoning` object that other servers take."""
    reasoning = fields.get("reasoning")
    return reasoning.get(key) if isinstance(reasoning, dict) else None
