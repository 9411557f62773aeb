"""POST /v1/responses, and GET and DELETE for a stored one."""

import asyncio
from contextlib import aclosing
from functools import cache

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json, to_json

from ....text.choice import Delta
from ...errors import ApiError
from ...middleware.request_log import call_of
from ...reply.json_writer import json_pieces
from ...reply.transport import Events, StreamedReply, WholeReply
from ...request.body import JsonRoute
from ...request.fields import Json
from ...served import ServedModel, find_served
from .request import Item, ItemReference, ResponsesRequest, read_item, to_messages
from .store import ResponseStore, Stored
from .writer import ResponseWriter, response_id_of

router = APIRouter(route_class=JsonRoute)


def store_of(request: Request) -> ResponseStore:
    return request.app.state.responses


def gather_messages(fields: ResponsesRequest, model: ServedModel, store: ResponseStore, tenant: int) -> list[Json]:
    referred_size = 0

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        return {item["id"]: item for item in from_json(store.get(tenant, response_id, "input").items)}

    def resolve(item: Item) -> Item:
        nonlocal referred_size
        if not isinstance(item, ItemReference):
            return item
        if not (found := output_of(response_id_of(item.id)).get(item.id)):
            raise ApiError("'input' refers to an item that is not stored.", "input")
        referred_size += len(to_json(found).decode())
        model.check_characters(referred_size, "input")
        return read_item(found)

    previous = fields.previous_response_id
    earlier = from_json(store.get(tenant, previous, "previous_response_id").messages) if previous else []
    return earlier + to_messages([resolve(item) for item in fields.items])


def to_store(response: Json, messages: list[Json]) -> Stored:
    items = to_json(response["output"], fallback=lambda logprobs: [])
    reply = to_messages([read_item(item) for item in from_json(items)])
    return Stored(b"".join(json_pieces(response)), items, to_json(messages + reply))


@router.post("/v1/responses")
async def create_response(fields: ResponsesRequest, request: Request) -> Response:
    model, tenant, store = find_served(request, fields.model, "generate"), call_of(request).tenant, store_of(request)

    def prepare() -> tuple[list[Json], ResponseWriter]:
        messages = gather_messages(fields, model, store, tenant)
        return messages, ResponseWriter(fields, fields.conversation(messages).start(model, fields, call_of(request)))

    messages, writer = await asyncio.to_thread(prepare)
    generation = writer.generation

    async def add(delta: Delta) -> None:
        writer.add(delta)
        if delta.finish and fields.store:  # before the client hears of the end, because it may continue at once
            store.put(tenant, writer.response["id"], await asyncio.to_thread(to_store, writer.response, messages))

    async def whole() -> Json:
        await add((await generation.whole())[0].joined())
        return writer.response

    async def events() -> Events:
        async with aclosing(generation.deltas()) as stream:
            async for [delta] in stream:
                await add(delta)
                yield writer.take_events()

    return StreamedReply(events(), generation.may_be_refused, writer.fail) if fields.stream else WholeReply(whole)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise ApiError("A stored response cannot be streamed again.", "stream", "unsupported_parameter")
    return Response(store_of(request).get(call_of(request).tenant, response_id).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Json:
    store_of(request).delete(call_of(request).tenant, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}
