"""POST /tokenize and /detokenize, and GET /tokenizer_info, as lm-eval calls them."""

import asyncio

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ..limits import MAX_TOKENIZED
from ..reply.transport import WholeReply
from ..request.body import JsonRoute
from ..request.fields import Json, Schema, TokenIds
from ..served import find_served

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(Schema):
    model: str | None = None
    prompt: str = Field(max_length=MAX_TOKENIZED)
    add_special_tokens: bool = True


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds = Field(max_length=MAX_TOKENIZED)


@router.post("/tokenize")
async def tokenize(fields: TokenizeRequest, request: Request) -> Response:
    model = find_served(request, fields.model)

    def encode() -> Json:
        tokens = model.text.tokenizer.encode(fields.prompt, fields.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_context}

    return WholeReply(lambda: asyncio.to_thread(encode))


@router.post("/detokenize")
async def detokenize(fields: DetokenizeRequest, request: Request) -> Response:
    model = find_served(request, fields.model)

    def decode() -> Json:
        model.check_ids(fields.tokens, "tokens")
        return {"prompt": model.text.tokenizer.detokenize(fields.tokens)}

    return WholeReply(lambda: asyncio.to_thread(decode))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    served = find_served(request, model)
    return {
        "bos_token": None,  # these three are listed even if the tokenizer has none
        "eos_token": None,
        "pad_token": None,
        **served.text.tokenizer.named,
        "chat_template": served.text.template.source or None,
        "model_max_length": served.max_context,
    }
