"""Build a response from deltas, and the events that tell a stream about it."""

import time
from collections.abc import Iterable, Iterator
from itertools import chain

from ....text.choice import Delta, Scored
from ...errors import ApiError
from ...generating.choice_reply import new_id
from ...generating.generation import Generation
from ...reply.json_writer import json_pieces
from ...request.fields import Json
from .request import ResponsesRequest

# For each kind of piece: its item's type, the prefix of that item's id, and the name of its text events.
KINDS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseWriter:
    def __init__(self, fields: ResponsesRequest, generation: Generation) -> None:
        self.generation, self.is_streamed = generation, fields.stream
        self.response: Json = fields.echo() | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": fields.model or generation.model.names[0],
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }
        self.events: list[Iterable[bytes]] = []
        self.num_events = 0
        self.kind = ""  # of the open item
        self.texts: list[str] = []
        self.logprobs: list[Scored] = []
        self._event("response.created", response=self.response)
        self._event("response.in_progress", response=self.response)

    def take_events(self) -> Iterator[bytes]:
        events, self.events = self.events, []
        return chain.from_iterable(events)

    def add(self, delta: Delta) -> None:
        for kind, text in delta.pieces:
            if kind == "call" or kind not in (self.kind, "arguments"):
                self._close("completed")
                self._open(kind, text)
            if kind != "call":
                logprobs = delta.scored if kind == "content" else []
                self.texts.append(text)
                self.logprobs += logprobs
                self._text_event("delta", logprobs, delta=text)
        if delta.finish:
            self._finish("incomplete" if delta.finish == "length" else "completed")

    def fail(self, error: ApiError) -> Iterator[bytes]:
        self._event("error", message=error.detail, code=error.code, param=error.param, **error.body())
        return self.take_events()

    def _finish(self, status: str) -> None:
        if not self.response["output"]:
            self._open("content", "")
        self._close(status)
        usage = self.generation.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {
                    "cached_tokens": cached,
                    "cache_write_tokens": usage["prompt_tokens"] - cached,
                },
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }
        self._event(f"response.{status}", response=self.response)

    def _open(self, kind: str, name: str) -> None:
        output, (item_type, prefix, _) = self.response["output"], KINDS[kind]
        self.kind, self.texts, self.logprobs = kind, [], []
        item_id = f"{prefix}_{self.response['id'].removeprefix('resp_')}_{len(output)}"
        bodies: dict[str, Json] = {
            "reasoning": {"summary": [], "content": []},
            "content": {"role": "assistant", "content": []},
            "call": {"call_id": new_id("call_"), "name": name, "arguments": ""},
        }
        output.append({"id": item_id, "type": item_type, "status": "in_progress", **bodies[kind]})
        self._event("response.output_item.added", output_index=len(output) - 1, item=output[-1])
        if kind != "call":
            self._event("response.content_part.added", **self._place(), part=self._part())

    def _close(self, status: str) -> None:
        if not self.kind:
            return
        item, text = self.response["output"][-1], "".join(self.texts)
        if self.kind == "call":
            item["arguments"] = text
            self._text_event("done", [], arguments=text, name=item["name"])
        else:
            item["content"] = [self._part()]
            self._text_event("done", self.logprobs, text=text)
            self._event("response.content_part.done", **self._place(), part=item["content"][0])
        item["status"] = status
        self._event("response.output_item.done", output_index=len(self.response["output"]) - 1, item=item)

    def _part(self) -> Json:
        extras = (
            {"annotations": [], "logprobs": self.generation.describe(self.logprobs)} if self.kind == "content" else {}
        )
        return {"type": KINDS[self.kind][2], "text": "".join(self.texts), **extras}

    def _place(self) -> Json:
        output = self.response["output"]
        within = {} if self.kind == "call" else {"content_index": 0}
        return {"item_id": output[-1]["id"], "output_index": len(output) - 1, **within}

    def _text_event(self, stage: str, logprobs: list[Scored], **fields: str) -> None:
        extras = {"logprobs": self.generation.describe(logprobs)} if self.kind == "content" else {}
        self._event(f"response.{KINDS[self.kind][2]}.{stage}", **self._place(), **fields, **extras)

    def _event(self, kind: str, **fields: object) -> None:
        if self.is_streamed:
            pieces = json_pieces({"type": kind, "sequence_number": self.num_events, **fields})
            self.events.append(chain([b"event: %b\ndata: " % kind.encode()], pieces, [b"\n\n"]))
            self.num_events += 1
