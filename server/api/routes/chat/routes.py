"""POST /v1/chat/completions"""

import asyncio

from fastapi import APIRouter, Request, Response

from ...generating.choice_reply import reply_with_choices
from ...generating.generation import Generation
from ...record import record_of
from ...request.body import JsonRoute
from ...served import find_served
from .request import ChatRequest
from .writer import ChatWriter

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(fields: ChatRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")

    def prepare() -> Generation:
        return fields.to_conversation().to_generation(model, fields, record_of(request))

    generation = await asyncio.to_thread(prepare)
    return reply_with_choices(generation, fields, ChatWriter(generation, wants_logprobs=fields.logprobs))
