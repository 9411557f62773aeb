"""What the commands that call a running server share."""

import argparse
import json
import os
from typing import Any

import httpx

TIMEOUT = httpx.Timeout(10, read=600)  # in seconds; a busy server may queue a request for minutes


class Refused(Exception):
    """The command cannot go on. The message is one line that names the cause."""


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    keys = os.environ.get("REDPOLL_API_KEY", "").split(",")  # the server's variable, which may list several
    parser.add_argument("--api-key", default=keys[0], help="default: REDPOLL_API_KEY")
    parser.add_argument("--model", help="default: the first that the server lists")


def connection_options(url: str, api_key: str) -> dict[str, Any]:
    """The arguments for an httpx client. The URL may leave out its scheme and its /v1."""
    if "://" not in url:
        url = f"http://{url}"
    root = url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return {"base_url": f"{root}/v1", "headers": headers, "timeout": TIMEOUT}


def check(response: httpx.Response) -> httpx.Response:
    """Return a response that succeeded, or raise Refused. The body of one that failed must have been read."""
    if response.is_success:
        return response
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):  # it is not in OpenAI's shape
        message = f"{response.url} answered {response.status_code}"
    raise Refused(message)


def read_event(line: str) -> dict[str, Any]:
    """The JSON on one line of an event stream, or {} if it has none. An error event raises Refused."""
    if not line.startswith("data:"):
        return {}
    data = line.removeprefix("data:")
    if data.lstrip().startswith("[DONE]"):
        return {}
    event = json.loads(data)
    if "error" in event:
        raise Refused(event["error"]["message"])
    return event
