"""The items of a response's input and output, and how they become chat messages."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from ...limits import MAX_MESSAGES
from ...request.conversation_fields import Content, Invocation, text_of
from ...request.fields import Json, Schema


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


def infer_type(item: Any) -> Any:
    """Clients may leave out the type of a message or of a reference."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    is_reference = "id" in item and "role" not in item
    return item | {"type": "item_reference" if is_reference else "message"}


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(infer_type),
]
read_item: Callable[[Json], Item] = TypeAdapter(Item).validate_python


def to_messages(items: list[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message. References must be resolved."""
    messages: list[Json] = []
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                turn = assistant_turn(messages, ended_by=["content"])
                turn["content"] = text_of(item.content)
            case MessageItem():
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": text_of(item.content)})
            case ReasoningItem():
                turn = assistant_turn(messages, ended_by=["content", "tool_calls"])
                turn["reasoning_content"] = "".join(part.text for part in item.content)
            case CallItem():
                turn = assistant_turn(messages, ended_by=[])
                turn.setdefault("tool_calls", []).append(item.for_template(item.call_id))
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
    return messages


def assistant_turn(messages: list[Json], ended_by: list[str]) -> Json:
    """The last message, if it is the assistant's and has none of the fields in `ended_by`. Else append a new one."""
    if messages:
        last = messages[-1]
        if last["role"] == "assistant" and not any(last.get(name) for name in ended_by):
            return last
    turn = {"role": "assistant", "content": ""}
    messages.append(turn)
    return turn
