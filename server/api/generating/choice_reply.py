"""The reply that chat and completions share: a list of choices, whole or streamed, with its id and usage."""

import time
from collections.abc import Iterator
from contextlib import aclosing
from itertools import chain
from typing import Protocol

from ...text.choice import Delta
from ..errors import ApiError
from ..reply.ids import new_id
from ..reply.json_writer import LazyList
from ..reply.transport import Events, Reply, StreamedReply, WholeReply, event
from ..request.fields import Json
from ..request.sampling_fields import ChoiceFields, StreamOptions
from .generation import Generation, Usage

END_OF_STREAM = b"data: [DONE]\n\n"


class ChoiceWriter(Protocol):
    """How one route writes its choices."""

    id_prefix: str
    whole_object: str  # the reply's `object` field
    chunk_object: str  # and a chunk's

    def whole(self, delta: Delta) -> Json:
        """A finished choice."""

    def chunks(self, delta: Delta) -> list[Json]:
        """The choices to stream for a delta, each in a chunk of its own."""


def reply_with_choices(generation: Generation, fields: ChoiceFields, writer: ChoiceWriter) -> Reply:
    common_fields = {
        "id": new_id(writer.id_prefix),
        "object": writer.chunk_object if fields.stream else writer.whole_object,
        "created": int(time.time()),
        "model": fields.model or generation.model.name,
    }
    if fields.stream:
        events = stream_choices(generation, writer, common_fields, fields.stream_options)
        return StreamedReply(events, may_be_refused=generation.may_be_refused, write_error=error_event)
    return WholeReply(lambda: collect_choices(generation, writer, common_fields))


async def collect_choices(generation: Generation, writer: ChoiceWriter, common_fields: Json) -> Json:
    deltas = await generation.whole()
    choices = LazyList(deltas, lambda delta: writer.whole(delta.joined()))
    return common_fields | {"choices": choices, "usage": describe_usage(generation.usage())}


async def stream_choices(
    generation: Generation, writer: ChoiceWriter, common_fields: Json, options: StreamOptions
) -> Events:
    usage_field: Json = {"usage": None} if options.include_usage else {}
    async with aclosing(generation.deltas()) as stream:
        async for deltas in stream:
            if options.continuous_usage_stats:
                usage_field = {"usage": describe_usage(generation.usage())}
            yield chunk_events(deltas, writer, common_fields, usage_field)

    if options.include_usage:
        usage_chunk = common_fields | {"choices": [], "usage": describe_usage(generation.usage())}
        yield chain(event(usage_chunk), [END_OF_STREAM])
    else:
        yield [END_OF_STREAM]


def chunk_events(deltas: list[Delta], writer: ChoiceWriter, common_fields: Json, usage_field: Json) -> Iterator[bytes]:
    """A generator, so that the transport can spread a long backlog over several turns of the event loop."""
    for delta in deltas:
        for choice in writer.chunks(delta):
            yield from event({**common_fields, "choices": [choice], **usage_field})


def error_event(error: ApiError) -> Iterator[bytes]:
    return event(error.body())


def describe_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.total,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
