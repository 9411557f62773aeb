"""`redpoll chat`: talk to a running server."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from .http_client import Refused, add_server_flags, check, connection_options, read_event

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--temperature", type=float)
    add_server_flags(parser)


def stream_reply(http: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with http.stream("POST", "/chat/completions", json=body | {"stream": True}) as response:
        if not response.is_success:
            response.read()
        for line in check(response).iter_lines():
            yield from (choice["delta"] for choice in read_event(line).get("choices", []))


def take_turn(http: httpx.Client, body: dict[str, Any]) -> str:
    """Print a reply as it comes, and return it. Ctrl-C ends it early."""
    reply = ""
    with suppress(KeyboardInterrupt):
        for delta in stream_reply(http, body):
            if (thought := delta.get("reasoning_content")) and sys.stdout.isatty():
                print(f"\x1b[2m{CONTROL.sub('', thought)}\x1b[0m", end="", flush=True)
            reply += (text := delta.get("content") or "")
            print(CONTROL.sub("", text), end="", flush=True)
    print()
    return reply


def chat(flags: argparse.Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    start = [{"role": "system", "content": flags.system}] if flags.system else []
    with httpx.Client(**connection_options(flags.url, flags.api_key)) as http, suppress(EOFError):
        model, messages = flags.model or check(http.get("/models")).json()["data"][0]["id"], start
        if sys.stdin.isatty():
            print(f"Talking to {model}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.")
        while True:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
            if line == "/clear":
                messages = start
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = take_turn(http, {"model": model, "messages": asked, "temperature": flags.temperature})
                    messages = [*asked, {"role": "assistant", "content": reply}]
                except Refused as error:
                    print(f"redpoll: {error}", file=sys.stderr)
