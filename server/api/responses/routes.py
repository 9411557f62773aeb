"""POST /v1/responses, and GET and DELETE for a stored one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache

from fastapi import APIRouter, Request, Response

from redpoll.server.api.call import call_of
from redpoll.server.api.errors import ApiError
from redpoll.server.api.responses.request import Item, ItemReference, ResponsesRequest, read_item, to_messages
from redpoll.server.api.responses.store import ResponseStore, Stored
from redpoll.server.api.responses.writer import ResponseWriter, response_id_of
from redpoll.server.api.schemas import Json
from redpoll.server.api.served import find_served
from redpoll.server.api.transport import JsonRoute, StreamedReply, WholeReply
from redpoll.server.text.choice import Delta

router = APIRouter(route_class=JsonRoute)


def store_of(request: Request) -> ResponseStore:
    return request.app.state.responses


def gather_messages(fields: ResponsesRequest, store: ResponseStore, tenant: int) -> list[Json]:
    @cache
    def output_of(response_id: str) -> dict[str, Item]:
        return {item["id"]: read_item(item) for item in store.get(tenant, response_id, "input").response["output"]}

    def resolve(item: Item) -> Item:
        if not isinstance(item, ItemReference):
            return item
        if found := output_of(response_id_of(item.id)).get(item.id):
            return found
        raise ApiError("'input' refers to an item that is not stored.", "input")

    previous = fields.previous_response_id
    earlier = store.get(tenant, previous, "previous_response_id").messages if previous else []
    return earlier + to_messages([resolve(item) for item in fields.items])


@router.post("/v1/responses")
async def create_response(fields: ResponsesRequest, request: Request) -> Response:
    model, tenant, store = find_served(request, fields.model, "generate"), call_of(request).tenant, store_of(request)
    messages = gather_messages(fields, store, tenant)
    generation = await asyncio.to_thread(lambda: fields.conversation(messages).start(model, fields, call_of(request)))
    writer = ResponseWriter(fields, generation)

    def add(delta: Delta) -> None:
        writer.add(delta)
        if delta.finish and fields.store:  # before the client hears of the end, because it may continue at once
            reply = to_messages([read_item(item) for item in writer.response["output"]])
            store.put(tenant, Stored(writer.response, messages + reply))

    async def whole() -> Json:
        add((await generation.whole())[0])
        return writer.response

    async def events() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(generation.deltas()) as stream:
                async for [delta] in stream:
                    add(delta)
                    yield writer.take_events()
        except ApiError as error:
            writer.fail(error)
            yield writer.take_events()

    return StreamedReply(events()) if fields.stream else WholeReply(whole)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Json:
    if stream:
        raise ApiError("A stored response cannot be streamed again.", "stream", "unsupported_parameter")
    return store_of(request).get(call_of(request).tenant, response_id).response


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Json:
    store_of(request).delete(call_of(request).tenant, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}
