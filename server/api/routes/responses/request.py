"""A Responses request, and its items as chat messages."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from .....model.batch import MAX_TOP_LOGPROBS
from ...errors import ApiError
from ...generating.conversation import (
    Content,
    Conversation,
    Effort,
    Function,
    Invocation,
    OutputFormat,
    ToolMode,
    text_of,
)
from ...limits import MAX_MESSAGES, MAX_TOOLS
from ...request.fields import FreeForm, Json, SamplingFields, Schema


class MessageItem(Schema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class CallItem(Invocation):
    type: Literal["function_call"]
    call_id: str


class CallOutputItem(Schema):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = ""


class ReasoningPart(Schema):
    text: str


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningPart], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []


class ItemReference(Schema):
    type: Literal["item_reference"]
    id: str


def with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
    return item


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(with_type),
]
read_item: Callable[[Json], Item] = TypeAdapter(Item).validate_python


class FlatTool(Function):
    type: Literal["function"]


FlatTools = Annotated[list[FlatTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FlatTools


class TextFormat(OutputFormat):
    name: str = Field(default="answer", max_length=1000)


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ReasoningOptions(Schema):
    effort: Effort | None = None


class ResponsesRequest(SamplingFields):
    unsupported: ClassVar[dict[str, list[Any]]] = SamplingFields.unsupported | {
        **{name: [] for name in ("conversation", "prompt", "moderation")},
        "background": [False],
        "context_management": [[]],
        "truncation": ["disabled"],
        "n": [1],
        "response_format": [{"type": "text"}],
    }
    limit_name: ClassVar[str] = "max_output_tokens"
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
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def conversation(self, messages: list[Json]) -> Conversation:
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *messages]
        if not messages:
            raise ApiError("'input' is empty.", "input")
        choice = self.tool_choice
        if isinstance(choice, FlatTool):
            choice = AllowedTools(type="allowed_tools", mode="required", tools=[choice])
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Conversation(
            messages=messages,
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            schema=self.text.format.content_schema("text.format"),
            is_strict=bool(self.text.format.strict),
            functions=list(self.tools),
            tool_mode=choice if isinstance(choice, str) else choice.mode,
            allowed_tools=None if isinstance(choice, str) else [tool.name for tool in choice.tools],
            parallel=self.parallel_tool_calls and not isinstance(self.tool_choice, FlatTool),
            effort=self.reasoning.effort,
            params=("input", "text.format"),
        )

    def echo(self) -> Json:
        """The settings that a response repeats."""
        shape = self.text.format
        names = {
            "instructions",
            "previous_response_id",
            "store",
            "max_output_tokens",
            "temperature",
            "top_p",
            "metadata",
        }
        return self.model_dump(include=names | {"parallel_tool_calls", "tool_choice"}) | {
            "tools": [tool.model_dump() | {"strict": tool.strict} for tool in self.tools],
            "text": {
                "format": shape.model_dump(by_alias=True) if shape.type == "json_schema" else {"type": shape.type}
            },
        }


def to_messages(items: list[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                assistant("content")["content"] = text_of(item.content)
            case MessageItem():
                messages.append({"role": "user" if item.role == "user" else "system", "content": text_of(item.content)})
            case ReasoningItem():
                assistant("content", "tool_calls")["reasoning_content"] = "".join(part.text for part in item.content)
            case CallItem():
                assistant().setdefault("tool_calls", []).append(item.for_template(item.call_id))
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
    return messages
