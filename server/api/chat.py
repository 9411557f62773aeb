"""POST /v1/chat/completions"""

import asyncio
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator

from redpoll.model.batch import MAX_TOP_LOGPROBS
from redpoll.server.api.access import tenant_of
from redpoll.server.api.envelope import Json, reply
from redpoll.server.api.errors import ApiError
from redpoll.server.api.generation import Generation, Job
from redpoll.server.api.limits import MAX_MESSAGES
from redpoll.server.api.schemas import ChoiceFields, Schema
from redpoll.server.api.served import find_served
from redpoll.server.api.transport import JsonRoute
from redpoll.server.text.choice import Delta
from redpoll.server.text.detokenizer import token_name
from redpoll.server.text.template import TemplateRefusal

router = APIRouter(route_class=JsonRoute)


class TextPart(Schema):
    type: str
    text: str

    @field_validator("type")
    @classmethod
    def only_text(cls, kind: str) -> str:
        if kind != "text":
            raise ValueError("only text parts are supported, not images, audio or files")
        return kind


class Message(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"tool_calls": [[]], "function_call": [], "audio": []}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None

    def for_template(self) -> Json:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


class ChatRequest(ChoiceFields):
    unsupported: ClassVar[dict[str, list[Any]]] = ChoiceFields.unsupported | {
        **{name: [] for name in ("audio", "web_search_options", "moderation", "chat_template")},
        **{name: [False] for name in ("echo", "continue_final_message")},
        "add_generation_prompt": [True],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
    }
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


@router.post("/v1/chat/completions")
async def create_chat_completion(fields: ChatRequest, request: Request) -> Response:
    model = find_served(request, fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")

    def prepare() -> Generation:
        template = model.text.template
        try:
            text = template.render([message.for_template() for message in fields.messages])
        except TemplateRefusal as error:
            raise ApiError(f"The model's chat template refused these messages: {error}", "messages") from None
        prompt = model.encode(text, template.is_plain, "messages")
        top_logprobs = fields.top_logprobs if fields.logprobs else None
        job = Job([prompt], "messages", fields.limit, None, top_logprobs, is_reply=True, stops=template.stops)
        return Generation(model, fields, job, tenant_of(request))

    generation = await asyncio.to_thread(prepare)
    return reply(generation, fields, ChatWriter(fields, generation))


class ChatWriter:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: ChatRequest, generation: Generation) -> None:
        self.wants_logprobs, self.tokenizer = fields.logprobs, generation.model.text.tokenizer
        self.end_tokens = generation.choices[0].request.end_tokens
        self.num_introduced = 0

    def whole(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text, "refusal": None}
        return choice(delta.index, "message", message, self._logprobs(delta), delta.finish)

    def chunks(self, delta: Delta) -> list[Json]:
        # The SDK wants choices introduced in order, and counts the logprobs of a choice's first chunk twice.
        introduced = range(self.num_introduced, delta.index + 1)
        self.num_introduced += len(introduced)
        chunks = [choice(index, "delta", {"role": "assistant", "content": ""}) for index in introduced]
        if delta.text or delta.scored:
            chunks.append(choice(delta.index, "delta", {"content": delta.text}, self._logprobs(delta)))
        if delta.finish:
            chunks.append(choice(delta.index, "delta", {}, finish=delta.finish))
        return chunks

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.wants_logprobs:
            return None
        content = [
            self._entry(token, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for token, score, _ in delta.scored
            if score and token not in self.end_tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self.tokenizer.bytes_of(token)
        return {"token": token_name(piece), "logprob": logprob, "bytes": list(piece)}


def choice(index: int, key: str, body: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
    return {"index": index, key: body, "logprobs": logprobs, "finish_reason": finish}
