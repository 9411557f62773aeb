"""`redpoll chat`: talk to a running server."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from .http_client import Refused, add_server_flags, check, connection_options, read_event

# All but tab and newline. A model's text must not drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
DIM = "\x1b[2m"
RESET = "\x1b[0m"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--temperature", type=float)
    add_server_flags(parser)


def chat(flags: argparse.Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    with httpx.Client(**connection_options(flags.url, flags.api_key)) as http:
        model = flags.model or first_model(http)
        if sys.stdin.isatty():
            print(f"Talking to {model}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.")
        history = opening
        for line in read_lines():
            if line == "/clear":
                history = opening
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = print_reply(http, {"model": model, "messages": messages, "temperature": flags.temperature})
            except Refused as error:  # the line stays out of the history, or every later turn might be refused too
                print(f"redpoll: {error}", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def first_model(http: httpx.Client) -> str:
    models = check(http.get("/models")).json()["data"]
    return models[0]["id"]


def read_lines() -> Iterator[str]:
    """The user's lines that are not blank, until the input ends."""
    prompt = "\n> " if sys.stdin.isatty() else ""
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return
        if line:
            yield line


def print_reply(http: httpx.Client, body: dict[str, Any]) -> str:
    """Print a reply as it comes, and return its content. Ctrl-C ends it early."""
    reply = ""
    with suppress(KeyboardInterrupt):
        for delta in stream_deltas(http, body):
            reasoning = delta.get("reasoning_content")
            if reasoning and sys.stdout.isatty():
                print(DIM + printable(reasoning) + RESET, end="", flush=True)
            content = delta.get("content") or ""
            reply += content
            print(printable(content), end="", flush=True)
    print()
    return reply


def stream_deltas(http: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with http.stream("POST", "/chat/completions", json=body | {"stream": True}) as response:
        if not response.is_success:
            response.read()  # for the error's message
        for line in check(response).iter_lines():
            for choice in read_event(line).get("choices", []):
                yield choice["delta"]


def printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("", text)
