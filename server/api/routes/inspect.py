"""POST /v1/inspect"""

import asyncio
import json
import os
import sys
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...text.detokenizer import token_name
from ..errors import ApiError, busy
from ..limits import MAX_INSPECTED, MAX_INSPECTIONS
from ..reply.transport import WholeReply
from ..request.body import JsonRoute
from ..request.fields import Json, Schema
from ..served import find_served

router = APIRouter(route_class=JsonRoute)
IDLE_SECONDS = 120


class InspectRequest(Schema):
    model: str | None = None
    prompt: str = Field(min_length=1, max_length=100 * MAX_INSPECTED)
    layer: int = Field(0, ge=0)
    head: int = Field(0, ge=0)


class Inspector:
    """The process starts when it is needed, takes one question at a time, and is ended when it has been idle."""

    def __init__(self) -> None:
        self.process: asyncio.subprocess.Process | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.turn, self.num_asking = asyncio.Lock(), 0

    async def ask(self, *question: object) -> Any:
        if self.num_asking >= MAX_INSPECTIONS:
            raise busy()
        self.num_asking += 1
        try:
            async with self.turn:
                return await self._exchange(json.dumps(question).encode() + b"\n")
        finally:
            self.num_asking -= 1

    async def _exchange(self, line: bytes) -> Any:
        if self.timer:
            self.timer.cancel()
        if self.process is None or self.process.returncode is not None:
            pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-P", "-m", "redpoll.server.inspector.worker"]
            self.process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=1 << 24)
            os.setpriority(os.PRIO_PROCESS, self.process.pid, 19)  # streams come first
        assert self.process.stdin and self.process.stdout
        answer = b""
        try:
            self.process.stdin.write(line)
            answer = await self.process.stdout.readline()
        finally:
            self.timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._stop)
            if not answer:  # it died, or its client left and the answer would go to the next one
                self._stop()
        if not answer:
            raise ApiError("The inspection failed.", status=500)
        return json.loads(answer)

    def _stop(self) -> None:
        if self.process and self.process.returncode is None:
            self.process.kill()
        self.process = None


@router.post("/v1/inspect")
async def inspect(fields: InspectRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "generate")
    loaded, tokenizer = model.loaded, model.text.tokenizer
    if loaded.capacity.has_encoder:
        raise ApiError("Only a decoder-only model can be inspected.", "model")
    for name, count in [("layer", loaded.num_layers), ("head", loaded.num_heads)]:
        if getattr(fields, name) >= count:
            raise ApiError(f"'{name}' must be from 0 to {count - 1}.", name)
    tokens = await asyncio.to_thread(tokenizer.encode, fields.prompt, True) or model.text.empty_prompt
    if len(tokens) > (limit := min(MAX_INSPECTED, loaded.capacity.max_context)):
        raise ApiError(f"'prompt' has {len(tokens)} tokens; at most {limit} can be inspected.", "prompt")
    model.check_ids(tokens, "prompt")

    def name_of(token: int) -> str:
        return token_name(tokenizer.bytes_of(token))

    async def produce() -> Json:
        inspector: Inspector = request.app.state.inspector
        attention, lens = await inspector.ask(
            str(model.text.folder), tokens, fields.layer, fields.head, loaded.quantize
        )
        guesses = [{"layer": at, "token": name_of(token), "probability": p} for at, (token, p) in enumerate(lens)]
        return {"tokens": list(map(name_of, tokens)), "attention": attention, "lens": guesses}

    return WholeReply(produce)
