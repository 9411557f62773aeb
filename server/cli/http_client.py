"""What the commands that call a running server share."""

import argparse
import json
import os
from contextlib import suppress
from typing import Any

import httpx


class Refused(Exception):
    """The command cannot go on. The message is one line that names the cause."""


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    keys = os.environ.get("REDPOLL_API_KEY", "")
    parser.add_argument("--api-key", default=keys.split(",")[0], help="default: REDPOLL_API_KEY")
    parser.add_argument("--model", help="default: the first that the server lists")


def connection_options(url: str, api_key: str) -> dict[str, Any]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return {"base_url": f"{base}/v1", "headers": headers, "timeout": httpx.Timeout(10, read=600)}


def check(response: httpx.Response) -> httpx.Response:
    """The body must have been read."""
    if response.is_success:
        return response
    with suppress(ValueError, LookupError, TypeError):
        raise Refused(response.json()["error"]["message"])
    raise Refused(f"{response.url} answered {response.status_code}")


def read_event(line: str) -> dict[str, Any]:
    event = json.loads(line[5:]) if line.startswith("data:") and "[DONE]" not in line[:12] else {}
    if "error" in event:
        raise Refused(event["error"]["message"])
    return event
