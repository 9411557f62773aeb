"""What chat and completions wrap around their choices, whole or streamed."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from redpoll.server.api.generation import Generation
from redpoll.server.api.schemas import ChoiceFields, Json
from redpoll.server.api.transport import Reply, StreamedReply, WholeReply, event
from redpoll.server.text.choice import Delta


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
        choices = [writer.whole(delta) for delta in await generation.whole()]
        return head | {"choices": choices, "usage": generation.usage()}

    async def events() -> AsyncGenerator[bytes, None]:
        options = fields.stream_options
        tail: Json = {"usage": None} if options.include_usage else {}
        async with aclosing(generation.deltas()) as stream:
            async for deltas in stream:
                if options.continuous_usage_stats:
                    tail = {"usage": generation.usage()}
                if chunks := [event({**head, "choices": [c], **tail}) for d in deltas for c in writer.chunks(d)]:
                    yield b"".join(chunks)
        usage = event(head | {"choices": [], "usage": generation.usage()}) if options.include_usage else b""
        yield usage + b"data: [DONE]\n\n"

    return StreamedReply(events()) if fields.stream else WholeReply(whole)
