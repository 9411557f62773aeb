"""`redpoll bench`: send the same requests to OpenAI-compatible servers, in turn, and compare them."""

import argparse
import asyncio
import itertools
import json
import secrets
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from tqdm import tqdm

from ..http_client import Refused, add_server_flags, check, connection_options, read_event
from .prompts import Messages, read_prompts


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urls", nargs="*", default=["http://127.0.0.1:8000"], metavar="[LABEL=]URL")
    parser.add_argument("--prompts", type=Path, help="a prompt a line, or JSON lines with text, prompt or messages")
    parser.add_argument("--clients", type=positive, default=1, help="requests in flight at once (default: 1)")
    parser.add_argument("--requests", type=positive, help="in a round (default: four a client)")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--max-tokens", type=positive, default=128, help="default: 128")
    parser.add_argument("--raw", action="store_true", help="use /v1/completions, for a model with no chat template")
    parser.add_argument("--extra", type=json.loads, default={}, metavar="JSON", help="more fields for each request")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    add_server_flags(parser)


def has_output(choice: dict[str, Any]) -> bool:
    """Some servers send the role before they have a token."""
    return bool(choice.get("text")) or any(value for key, value in choice.get("delta", {}).items() if key != "role")


@dataclass
class Server:
    label: str
    http: httpx.AsyncClient
    model: str = ""
    firsts: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    rounds: list[tuple[float, float]] = field(default_factory=list)  # output and prompt tokens a second

    async def ask(self, path: str, body: dict[str, Any]) -> tuple[int, int]:
        """Time one stream, and return its output and prompt tokens."""
        times, usage, start = [], None, time.perf_counter()
        async with self.http.stream("POST", path, json={"model": self.model} | body) as response:
            if not response.is_success:
                await response.aread()
            async for line in check(response).aiter_lines():
                event = read_event(line)
                usage = event.get("usage") or usage
                if any(map(has_output, event.get("choices", []))):
                    times.append(time.perf_counter())
        if not usage:
            raise Refused(f"{self.label} does not report usage in a stream")
        self.firsts.append((times[0] if times else time.perf_counter()) - start)
        self.gaps += np.diff(times).tolist()
        return usage["completion_tokens"], usage["prompt_tokens"]

    async def run_round(self, path: str, bodies: list[dict[str, Any]], clients: int, progress: tqdm) -> None:
        queue, counts, start = iter(bodies), [], time.perf_counter()

        async def client() -> None:
            for body in queue:
                counts.append(await self.ask(path, body))
                progress.update()

        await asyncio.gather(*(client() for _ in range(clients)))
        self.rounds.append(tuple(np.sum(counts, axis=0) / (time.perf_counter() - start)))

    def summary(self, first: "Server") -> dict[str, Any]:
        def spread(seconds: list[float]) -> dict[str, float | None]:
            return {
                name: 1e3 * np.percentile(seconds, at) if seconds else None
                for name, at in [("median", 50), ("p99", 99)]
            }

        output, prompt = np.median(self.rounds, axis=0)
        ratios = [ours[0] / theirs[0] for ours, theirs in zip(first.rounds, self.rounds, strict=True) if theirs[0]]
        return {
            "label": self.label,
            "output_tokens_per_second": output,
            "prompt_tokens_per_second": prompt,
            "first_token_ms": spread(self.firsts),
            "gap_ms": spread(self.gaps),
            "first_server_ratio": statistics.median(ratios) if ratios else None,
        }


def request_body(messages: Messages, tag: str, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    """The tag keeps a prompt that comes round again out of every prefix cache."""
    messages = [messages[0] | {"content": f"{tag}. {messages[0]['content']}"}, *messages[1:]]
    prompt = {"prompt": "\n".join(each["content"] for each in messages)} if flags.raw else {"messages": messages}
    # Every setting is given, because servers' defaults differ.
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0, "seed": seed, "max_tokens": flags.max_tokens}
    return prompt | sampling | flags.extra | {"stream": True, "stream_options": {"include_usage": True}}


async def race(flags: argparse.Namespace) -> list[dict[str, Any]]:
    prompts, count = itertools.cycle(read_prompts(flags.prompts)), flags.requests or 4 * flags.clients
    path, servers = "/completions" if flags.raw else "/chat/completions", []
    for given in flags.urls:
        label, _, url = given.rpartition("=")
        http = httpx.AsyncClient(
            **connection_options(url, flags.api_key), limits=httpx.Limits(max_keepalive_connections=0)
        )
        model = flags.model or check(await http.get("/models")).json()["data"][0]["id"]
        await Server(url, http, model).ask(path, request_body([{"role": "user", "content": "Hi"}], "0", 0, flags))
        servers.append(Server(label or url, http, model))
    with tqdm(total=flags.rounds * len(servers) * count, unit="request", leave=False, disable=None) as progress:
        for turn in range(flags.rounds):
            tags = [str(secrets.randbelow(10_000)) for _ in range(count)]
            bodies = [request_body(next(prompts), tag, int(tag), flags) for tag in tags]
            for server in servers[:: -1 if turn % 2 else 1]:
                await server.run_round(path, bodies, flags.clients, progress)
    return [server.summary(servers[0]) for server in servers]


def bench(flags: argparse.Namespace) -> None:
    if not isinstance(flags.extra, dict):
        raise Refused("--extra must be a JSON object")
    if flags.json and not flags.json.parent.is_dir():
        raise Refused(f"there is no folder {flags.json.parent}")
    results = asyncio.run(race(flags))
    width = max(len(result["label"]) for result in results)
    titles = ["out tok/s", "in tok/s", "first ms", "p99", "gap ms", "p99", "ratio"]
    print(" " * width + "".join(f"{title:>11}" for title in titles))
    for result in results:
        label, output, prompt, first, gap, ratio = result.values()
        cells = [output, prompt, *first.values(), *gap.values(), ratio]
        print(f"{label:{width}}" + "".join(f"{'-':>11}" if cell is None else f"{cell:11.2f}" for cell in cells))
    if flags.json:
        flags.json.write_text(json.dumps(results, indent=1) + "\n")
