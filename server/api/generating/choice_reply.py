"""What chat and completions wrap around their choices, whole or streamed."""

import secrets
import time
from contextlib import aclosing
from itertools import chain
from typing import Protocol

from ...text.choice import Delta
from ..reply.json_writer import LazyList
from ..reply.transport import Events, Reply, StreamedReply, WholeReply, event
from ..request.fields import ChoiceFields, Json
from .generation import Generation


class ChoiceWriter(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, delta: Delta) -> Json: ...

    def chunks(self, delta: Delta) -> list[Json]:
        """The choices to send for a delta, each in a chunk of its own."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def reply(generation: Generation, fields: ChoiceFields, writer: ChoiceWriter) -> Reply:
    head = {
        "id": new_id(writer.id_prefix),
        "object": writer.chunk_object if fields.stream else writer.whole_object,
        "created": int(time.time()),
        "model": fields.model or generation.model.names[0],
    }

    async def whole() -> Json:
        choices = LazyList(await generation.whole(), lambda delta: writer.whole(delta.joined()))
        return head | {"choices": choices, "usage": generation.usage()}

    async def events() -> Events:
        options = fields.stream_options
        tail: Json = {"usage": None} if options.include_usage else {}
        async with aclosing(generation.deltas()) as stream:
            async for deltas in stream:
                if options.continuous_usage_stats:
                    tail = {"usage": generation.usage()}
                choices = (choice for delta in deltas for choice in writer.chunks(delta))
                yield chain.from_iterable(event({**head, "choices": [choice], **tail}) for choice in choices)
        usage = event(head | {"choices": [], "usage": generation.usage()}) if options.include_usage else []
        yield chain(usage, [b"data: [DONE]\n\n"])

    if not fields.stream:
        return WholeReply(whole)
    return StreamedReply(events(), generation.may_be_refused, lambda error: event(error.body()))
