"""A Responses request, and how it becomes a Conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from .....model.batch import MAX_TOP_LOGPROBS
from ...errors import ApiError
from ...generating.conversation import Conversation
from ...limits import MAX_MESSAGES, MAX_TOOLS
from ...request.conversation_fields import Budget, Effort, Function, OutputFormat, ToolMode
from ...request.fields import FreeForm, Json, Schema, Unsupported
from ...request.foreign_fields import refuse
from ...request.sampling_fields import SamplingFields
from .items import Item, MessageItem

# The fields that a response repeats just as they were given.
ECHOED_FIELDS = {
    "instructions",
    "previous_response_id",
    "store",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
}


# Chat nests a tool's fields under `function`. Here they are beside its type.
class FlatTool(Function):
    type: Literal["function"]


FlatTools = Annotated[list[FlatTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FlatTools


class TextFormat(OutputFormat):
    name: str = Field(default="answer", max_length=1000)

    def echo(self) -> Json:
        if self.type == "json_schema":
            return self.model_dump(by_alias=True)
        return {"type": self.type}


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ReasoningOptions(Schema):
    effort: Effort | None = None
    max_tokens: Budget | None = None


class ResponsesRequest(SamplingFields):
    unsupported: ClassVar[Unsupported] = {
        **SamplingFields.unsupported,
        **refuse("conversation", "prompt", "moderation"),
        **refuse("background", unless=[False]),
        **refuse("context_management", unless=[[]]),
        **refuse("truncation", unless=["disabled"]),
        **refuse("n", unless=[1]),
        **refuse("response_format", unless=[{"type": "text"}]),
    }
    max_tokens_name: ClassVar[str] = "max_output_tokens"

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    tools: FlatTools = []
    tool_choice: ToolMode | FlatTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], Field(max_length=64, fail_fast=True)] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: Annotated[FreeForm, Field(max_length=64)] = {}

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input

    @property
    def tool_mode(self) -> ToolMode:
        if isinstance(self.tool_choice, FlatTool):
            return "required"
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.mode
        return self.tool_choice

    @property
    def allowed_tool_names(self) -> list[str] | None:
        if isinstance(self.tool_choice, FlatTool):
            return [self.tool_choice.name]
        if isinstance(self.tool_choice, AllowedTools):
            return [tool.name for tool in self.tool_choice.tools]
        return None

    def to_conversation(self, messages: list[Json]) -> Conversation:
        """`messages` are those of any previous response, then this request's items."""
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *messages]
        if not messages:
            raise ApiError("'input' is empty.", "input")
        wants_logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        forces_one_call = isinstance(self.tool_choice, FlatTool)
        return Conversation(
            messages=messages,
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            content_schema=self.text.format.content_schema("text.format"),
            is_strict=bool(self.text.format.strict),
            functions=list(self.tools),
            tool_mode=self.tool_mode,
            allowed_tools=self.allowed_tool_names,
            parallel_calls=self.parallel_tool_calls and not forces_one_call,
            reasoning_effort=self.reasoning.effort,
            reasoning_budget=self.reasoning.max_tokens,
            messages_param="input",
            format_param="text.format",
        )

    def echo(self) -> Json:
        """The settings that a response repeats."""
        return {
            **self.model_dump(include=ECHOED_FIELDS),
            "tools": [tool.model_dump() | {"strict": tool.strict} for tool in self.tools],
            "text": {"format": self.text.format.echo()},
        }
