"""POST /v1/responses, and GET and DELETE for a stored one."""

import asyncio
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from ....text.choice import Delta
from ...errors import ApiError
from ...record import RequestRecord, record_of
from ...reply.transport import Events, StreamedReply, WholeReply
from ...request.body import JsonRoute
from ...request.fields import Json
from ...served import ServedModel, find_served
from .history import gather_messages, pack_response
from .request import ResponsesRequest
from .store import ResponseStore
from .writer import ResponseWriter

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
async def create_response(fields: ResponsesRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    pending = await asyncio.to_thread(PendingResponse, fields, model, store_of(request), record_of(request))
    if fields.stream:
        may_be_refused = pending.generation.may_be_refused
        return StreamedReply(pending.events(), may_be_refused=may_be_refused, write_error=pending.writer.fail)
    return WholeReply(pending.whole)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise ApiError("A stored response cannot be streamed again.", "stream", code="unsupported_parameter")
    stored = store_of(request).get(record_of(request).tenant, response_id)
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Json:
    store_of(request).delete(record_of(request).tenant, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def store_of(request: Request) -> ResponseStore:
    return request.app.state.responses


class PendingResponse:
    """Generates one response and stores it. Building it renders the prompt, so do that off the event loop."""

    def __init__(
        self, fields: ResponsesRequest, model: ServedModel, store: ResponseStore, record: RequestRecord
    ) -> None:
        self.store = store
        self.is_stored = fields.store
        self.tenant = record.tenant
        self.messages = gather_messages(fields, model, store, record.tenant)
        self.generation = fields.to_conversation(self.messages).to_generation(model, fields, record)
        self.writer = ResponseWriter(fields, self.generation)

    async def whole(self) -> Json:
        [delta] = await self.generation.whole()  # a response has one choice
        await self._add(delta.joined())
        return self.writer.response

    async def events(self) -> Events:
        async with aclosing(self.generation.deltas()) as stream:
            async for [delta] in stream:
                await self._add(delta)
                yield self.writer.take_events()

    async def _add(self, delta: Delta) -> None:
        self.writer.add(delta)
        if delta.finish and self.is_stored:  # before the client hears of the end, because it may continue at once
            response = self.writer.response
            stored = await asyncio.to_thread(pack_response, response, self.messages)
            self.store.put(self.tenant, response["id"], stored)
