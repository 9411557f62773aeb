"""POST /v1/inspect: one head's attention over a prompt, and each layer's best guess at the next token."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...ipc.inspector_process import InspectionError, InspectorProcess
from ...ipc.messages import Inspect
from ...text.detokenizer import token_name
from ..errors import ApiError, busy
from ..limits import MAX_INSPECTED, MAX_INSPECTIONS
from ..reply.transport import WholeReply
from ..request.body import JsonRoute
from ..request.fields import Json, Schema
from ..served import ServedModel, find_served

router = APIRouter(route_class=JsonRoute)
MAX_PROMPT_CHARACTERS = 100 * MAX_INSPECTED


class InspectRequest(Schema):
    model: str | None = None
    prompt: str = Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    layer: int = Field(0, ge=0)
    head: int = Field(0, ge=0)


@router.post("/v1/inspect")
async def inspect(fields: InspectRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    if model.loaded.capacity.has_encoder:
        raise ApiError("Only a decoder-only model can be inspected.", "model")
    check_index("layer", fields.layer, count=model.loaded.num_layers)
    check_index("head", fields.head, count=model.loaded.num_heads)
    question = Inspect(
        folder=str(model.text.folder),
        tokens=await tokenize_prompt(model, fields.prompt),
        layer=fields.layer,
        head=fields.head,
        quantize=model.loaded.quantize,
        max_context=model.loaded.capacity.max_context,
    )
    return WholeReply(partial(run_inspection, request.app.state.inspector, model, question))


def check_index(name: str, index: int, count: int) -> None:
    if index >= count:
        raise ApiError(f"'{name}' must be from 0 to {count - 1}.", name)


async def tokenize_prompt(model: ServedModel, prompt: str) -> list[int]:
    tokens = await asyncio.to_thread(model.text.tokenizer.encode, prompt, add_special_tokens=True)
    if not tokens:
        tokens = model.text.empty_prompt
    limit = min(MAX_INSPECTED, model.loaded.capacity.max_context)
    if len(tokens) > limit:
        raise ApiError(f"'prompt' has {len(tokens)} tokens; at most {limit} can be inspected.", "prompt")
    model.check_ids(tokens, "prompt")
    return tokens


async def run_inspection(inspector: InspectorProcess, model: ServedModel, question: Inspect) -> Json:
    if inspector.num_pending >= MAX_INSPECTIONS:
        raise busy()
    try:
        answer = await inspector.ask(question)
    except InspectionError:
        raise ApiError("The inspection failed.", status=500) from None

    def name_of(token: int) -> str:
        return token_name(model.text.tokenizer.bytes_of(token))

    return {
        "tokens": [name_of(token) for token in question.tokens],
        "attention": answer.attention,
        "lens": [
            {"layer": layer, "token": name_of(token), "probability": probability}
            for layer, (token, probability) in enumerate(answer.lens)
        ],
    }
