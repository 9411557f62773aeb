"""POST /v1/chat/completions"""

import asyncio
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ....model.batch import MAX_TOP_LOGPROBS
from ...text.choice import Delta
from ...text.parser import Piece
from ..errors import ApiError
from ..generating.choice_reply import new_id, reply
from ..generating.conversation import (
    Content,
    Conversation,
    Effort,
    Function,
    Invocation,
    OutputFormat,
    ToolMode,
    text_of,
)
from ..generating.generation import Generation
from ..limits import MAX_MESSAGES, MAX_TOOLS
from ..middleware.request_log import call_of
from ..request.body import JsonRoute
from ..request.fields import ChoiceFields, FreeForm, Json, Schema
from ..served import find_served

router = APIRouter(route_class=JsonRoute)


class ToolCall(Schema):
    id: str = ""
    function: Invocation


class Message(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"function_call": [], "audio": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    tool_call_id: str | None = None

    @classmethod
    def respell(cls, fields: Json) -> Json:
        names = {"reasoning": "reasoning_content", "thinking": "reasoning_content", "refusal": "content"}
        others = {ours: fields[name] for name, ours in names.items() if isinstance(fields.get(name), str)}
        return fields | {name: text for name, text in others.items() if not fields.get(name)}

    def for_template(self) -> Json:
        message = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [call.function.for_template(call.id) for call in self.tool_calls]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content),
            **message,
        }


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


class Prediction(Schema):
    content: Content = ""


class ChatRequest(ChoiceFields):
    unsupported: ClassVar[dict[str, list[Any]]] = ChoiceFields.unsupported | {
        **{name: [] for name in ("audio", "web_search_options", "moderation", "chat_template")},
        **{name: [False] for name in ("echo", "continue_final_message")},
        "add_generation_prompt": [True],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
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
    chat_template_kwargs: FreeForm = {}

    @classmethod
    def respell(cls, fields: Json) -> Json:
        reasoning = fields.get("reasoning")
        effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
        if fields.get("think") is False or fields.get("enable_thinking") is False:
            effort = "none"
        return {"reasoning_effort": effort} | super().respell(fields)

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        choice, shape = self.tool_choice, self.response_format
        if isinstance(choice, Tool):
            choice = AllowedToolsChoice(allowed_tools=AllowedTools(mode="required", tools=[choice]))
        allowed = None if isinstance(choice, str) else [tool.function.name for tool in choice.allowed_tools.tools]
        if (inner := shape.json_schema).given is not None:
            shape = shape.model_copy(update={"given": inner.given, "strict": inner.strict or shape.strict})
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            max_tokens=self.limit,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            schema=shape.content_schema("response_format"),
            is_strict=bool(shape.strict),
            functions=[tool.function for tool in self.tools],
            tool_mode=choice if isinstance(choice, str) else choice.allowed_tools.mode,
            allowed_tools=allowed,
            parallel=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            prediction=text_of(self.prediction.content),
            effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
        )


@router.post("/v1/chat/completions")
async def create_chat_completion(fields: ChatRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    generation = await asyncio.to_thread(lambda: fields.conversation().start(model, fields, call_of(request)))
    return reply(generation, fields, ChatWriter(generation, fields.logprobs))


class ChatWriter:
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, wants_logprobs: bool) -> None:
        self.generation, self.wants_logprobs = generation, wants_logprobs
        self.num_introduced = 0
        self.num_calls: Counter[int] = Counter()

    def whole(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        for kind, text in delta.pieces:
            if kind == "reasoning":
                message["reasoning_content"] = text
            elif kind == "call":
                message["content"] = delta.text or None
                message.setdefault("tool_calls", []).append(new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] = text
        return choice(delta.index, "message", message, self._logprobs(delta), delta.finish)

    def chunks(self, delta: Delta) -> list[Json]:
        # The SDK wants choices introduced in order, and counts the logprobs of a choice's first chunk twice.
        introduced = range(self.num_introduced, delta.index + 1)
        self.num_introduced += len(introduced)
        chunks = [choice(index, "delta", {"role": "assistant", "content": ""}) for index in introduced]
        bodies = [self._body(delta.index, piece) for piece in delta.pieces] or [{}] * bool(delta.scored)
        chunks += [choice(delta.index, "delta", body) for body in bodies]
        if delta.scored:
            chunks[-1]["logprobs"] = self._logprobs(delta)
        if delta.finish:
            chunks.append(choice(delta.index, "delta", {}, finish=delta.finish))
        return chunks

    def _body(self, index: int, piece: Piece) -> Json:
        if piece.kind in ("content", "reasoning"):
            return {"content" if piece.kind == "content" else "reasoning_content": piece.text}
        self.num_calls[index] += piece.kind == "call"
        call = new_call(piece.text) if piece.kind == "call" else {"function": {"arguments": piece.text}}
        return {"tool_calls": [{"index": self.num_calls[index] - 1, **call}]}

    def _logprobs(self, delta: Delta) -> Json | None:
        return {"content": self.generation.describe(delta.scored), "refusal": None} if self.wants_logprobs else None


def new_call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


def choice(index: int, key: str, body: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
    return {"index": index, key: body, "logprobs": logprobs, "finish_reason": finish}
