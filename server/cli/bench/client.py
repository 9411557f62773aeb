"""Send timed requests to OpenAI-compatible servers, which take turns so that their rates can be compared."""

import argparse
import asyncio
import json
import statistics
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from ..http_client import Refused, check, connection_options, read_event
from .prompts import Messages, user_message

Json = dict[str, Any]
Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

# Every setting is given, because servers' defaults differ. Greedy text would loop, which flatters speculation.
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0}
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: str | None
    prompt_tokens: int
    output_tokens: int
    first_token_seconds: float
    chunk_times: list[float]  # when each chunk with some output arrived


@dataclass(frozen=True)
class Server:
    label: str
    http: httpx.AsyncClient
    model: str
    is_raw: bool  # whether to use /v1/completions in place of the chat route
    extra_fields: Json  # the user's, which override the benchmark's

    async def ask(self, messages: Messages, **fields: Any) -> Reply:
        """Stream one reply. `fields` go into the request's body."""
        path = "/completions" if self.is_raw else "/chat/completions"
        body = self._request_body(messages, fields)
        start = time.perf_counter()
        async with self.http.stream("POST", path, json=body) as response:
            if not response.is_success:
                await response.aread()
            return await self._read_stream(check(response), start)

    def _request_body(self, messages: Messages, fields: Json) -> Json:
        body: Json = {"model": self.model, "seed": seed_for(messages)}
        if self.is_raw:
            body["prompt"] = "\n".join(message["content"] for message in messages)
        else:
            body["messages"] = messages
        return body | SAMPLING | fields | self.extra_fields | STREAMING

    async def _read_stream(self, response: httpx.Response, start: float) -> Reply:
        texts = []
        chunk_times = []
        finish_reason = None
        usage = None
        async for line in response.aiter_lines():
            event = read_event(line)
            usage = event.get("usage") or usage
            choices = event.get("choices", [])
            if any(map(has_output, choices)):
                chunk_times.append(time.perf_counter())
            for choice in choices:
                texts.append(text_of(choice))
                finish_reason = choice.get("finish_reason") or finish_reason
        if not usage:
            raise Refused(f"{self.label} does not report usage in a stream")
        first_token_time = chunk_times[0] if chunk_times else time.perf_counter()
        return Reply(
            text="".join(texts),
            finish_reason=finish_reason,
            prompt_tokens=usage["prompt_tokens"],
            output_tokens=usage["completion_tokens"],
            first_token_seconds=first_token_time - start,
            chunk_times=chunk_times,
        )


def seed_for(messages: Messages) -> int:
    """The same on every server, and small enough for one that reads a seed as a signed 32-bit number."""
    return zlib.crc32(json.dumps(messages).encode()) % 2**31


def has_output(choice: Json) -> bool:
    """Some servers send the role before they have a token."""
    delta = choice.get("delta", {})
    return bool(choice.get("text")) or any(value for key, value in delta.items() if key != "role")


def text_of(choice: Json) -> str:
    if "delta" in choice:
        return choice["delta"].get("content") or ""
    return choice.get("text") or ""


@asynccontextmanager
async def connect(flags: argparse.Namespace, warm_up_tokens: int) -> AsyncIterator[list[Server]]:
    """The servers that the command line names, each warmed up by one request."""
    async with AsyncExitStack() as stack:
        servers = []
        for address in flags.urls:
            label, _, url = address.rpartition("=")
            # Each request gets a new connection: a server may close an idle one while another server has its turn.
            limits = httpx.Limits(max_keepalive_connections=0)
            http = httpx.AsyncClient(**connection_options(url, flags.api_key), limits=limits)
            await stack.enter_async_context(http)
            model = flags.model or await first_model(http)
            server = Server(label or url, http, model, is_raw=flags.raw, extra_fields=flags.extra)
            await server.ask([user_message("Hi")], max_tokens=warm_up_tokens)
            servers.append(server)
        yield servers


async def first_model(http: httpx.AsyncClient) -> str:
    response = check(await http.get("/models"))
    return response.json()["data"][0]["id"]


async def run_clients(
    num_clients: int, jobs: list[Job], do_job: Callable[[Job], Awaitable[Outcome]]
) -> tuple[list[Outcome], float]:
    """Do the jobs, `num_clients` at a time. Return their outcomes, and the seconds that it all took."""
    waiting = iter(jobs)
    outcomes = []

    async def client() -> None:
        for job in waiting:
            outcomes.append(await do_job(job))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(num_clients)))
    return outcomes, time.perf_counter() - start


def turn_order(num_servers: int, round_index: int) -> list[int]:
    """Every other round runs backwards, so that a machine that speeds up or slows down favours no server."""
    order = list(range(num_servers))
    return order[::-1] if round_index % 2 else order


def median_ratio(rates: list[float], other_rates: list[float]) -> float | None:
    """Rates are compared round by round, because the machine's speed drifts. None if the others are all zero."""
    ratios = [rate / other for rate, other in zip(rates, other_rates, strict=True) if other]
    return statistics.median(ratios) if ratios else None
