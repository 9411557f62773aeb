"""Build a response from deltas, and the events that tell a stream about it."""

import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from ....text.choice import Delta, Scored
from ...errors import ApiError
from ...generating.generation import Generation, Usage
from ...reply.ids import new_id
from ...reply.transport import named_event
from ...request.fields import Json
from .request import ResponsesRequest

RESPONSE_ID_PREFIX = "resp_"


class ItemNames(NamedTuple):
    """What the API calls one kind of output item."""

    item_type: str
    id_prefix: str
    text_type: str  # names the part that holds its text, and the events that stream it


# By the kind of piece that opens the item.
ITEM_NAMES = {
    "reasoning": ItemNames(item_type="reasoning", id_prefix="rs", text_type="reasoning_text"),
    "content": ItemNames(item_type="message", id_prefix="msg", text_type="output_text"),
    "call": ItemNames(item_type="function_call", id_prefix="fc", text_type="function_call_arguments"),
}


def make_item_id(prefix: str, response_id: str, output_index: int) -> str:
    """An item's id holds its response's, so a reference to it needs no index of items."""
    return f"{prefix}_{response_id.removeprefix(RESPONSE_ID_PREFIX)}_{output_index}"


def response_id_of(item_id: str) -> str:
    _, _, after_prefix = item_id.partition("_")
    random_part, _, _ = after_prefix.partition("_")
    return RESPONSE_ID_PREFIX + random_part


class ResponseWriter:
    """Adds each delta to `response`, whose last output item stays open until another kind of piece comes.

    For a stream it also queues an event for each change, which `take_events` hands over.
    """

    def __init__(self, fields: ResponsesRequest, generation: Generation) -> None:
        self.generation = generation
        self.is_streamed = fields.stream
        self.output: list[Json] = []
        self.response: Json = {
            **fields.echo(),
            "id": new_id(RESPONSE_ID_PREFIX),
            "object": "response",
            "created_at": int(time.time()),
            "model": fields.model or generation.model.name,
            "status": "in_progress",
            "output": self.output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self.queued_events: list[Iterable[bytes]] = []
        self.sequence_number = 0  # of the next event
        # The open item.
        self.item_kind = ""
        self.item_texts: list[str] = []
        self.item_logprobs: list[Scored] = []

        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def add(self, delta: Delta) -> None:
        for piece in delta.pieces:
            if piece.kind == "call":
                self._open_item("call", function_name=piece.text)
                continue
            if piece.kind not in (self.item_kind, "arguments"):  # arguments continue the open call
                self._open_item(piece.kind)
            logprobs = delta.scored if piece.kind == "content" else []
            self.item_texts.append(piece.text)
            self.item_logprobs += logprobs
            self._emit_text("delta", logprobs, delta=piece.text)
        if delta.finish:
            self._finish("incomplete" if delta.finish == "length" else "completed")

    def take_events(self) -> Iterator[bytes]:
        events = self.queued_events
        self.queued_events = []
        return chain.from_iterable(events)

    def fail(self, error: ApiError) -> Iterator[bytes]:
        """The events that end a stream with an error."""
        # The API puts these fields at the top level, but the SDK raises only for an `error` object.
        self._emit("error", message=error.detail, code=error.code, param=error.param, **error.body())
        return self.take_events()

    def _finish(self, status: str) -> None:
        if not self.output:
            self._open_item("content")
        self._close_item(status)
        self.response["status"] = status
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response["usage"] = describe_usage(self.generation.usage())
        self._emit(f"response.{status}", response=self.response)

    def _open_item(self, kind: str, function_name: str = "") -> None:
        """Start an output item, after closing the one before it."""
        if self.output:
            self._close_item("completed")
        self.item_kind = kind
        self.item_texts = []
        self.item_logprobs = []

        names = ITEM_NAMES[kind]
        output_index = len(self.output)
        item: Json = {
            "id": make_item_id(names.id_prefix, self.response["id"], output_index),
            "type": names.item_type,
            "status": "in_progress",
        }
        if kind == "reasoning":
            item |= {"summary": [], "content": []}
        elif kind == "content":
            item |= {"role": "assistant", "content": []}
        else:
            num_calls = sum("call_id" in earlier for earlier in self.output)
            item |= {"call_id": self.generation.call_id(num_calls), "name": function_name, "arguments": ""}
        self.output.append(item)

        self._emit("response.output_item.added", output_index=output_index, item=item)
        if kind != "call":
            self._emit("response.content_part.added", **self._location(), part=self._content_part(""))

    def _close_item(self, status: str) -> None:
        item = self.output[-1]
        text = "".join(self.item_texts)
        if self.item_kind == "call":
            item["arguments"] = text
            self._emit_text("done", [], arguments=text, name=item["name"])
        else:
            part = self._content_part(text)
            item["content"] = [part]
            self._emit_text("done", self.item_logprobs, text=text)
            self._emit("response.content_part.done", **self._location(), part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self.output) - 1, item=item)

    def _content_part(self, text: str) -> Json:
        part: Json = {"type": ITEM_NAMES[self.item_kind].text_type, "text": text}
        if self.item_kind == "content":
            part["annotations"] = []
            part["logprobs"] = self.generation.describe_logprobs(self.item_logprobs)
        return part

    def _location(self) -> Json:
        """The fields by which an event points at the open item's text."""
        location = {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}
        if self.item_kind != "call":
            location["content_index"] = 0
        return location

    def _emit_text(self, stage: str, logprobs: list[Scored], **fields: object) -> None:
        """Queue the "delta" or the "done" event of the open item's text."""
        if self.item_kind == "content":
            fields["logprobs"] = self.generation.describe_logprobs(logprobs)
        text_type = ITEM_NAMES[self.item_kind].text_type
        self._emit(f"response.{text_type}.{stage}", **self._location(), **fields)

    def _emit(self, event_type: str, **fields: object) -> None:
        if not self.is_streamed:
            return
        payload = {"type": event_type, "sequence_number": self.sequence_number, **fields}
        self.queued_events.append(named_event(event_type, payload))
        self.sequence_number += 1


def describe_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.prompt - usage.cached},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.total,
    }
