"""What `redpoll serve` prints once it is ready: the models, the addresses, and a request to try."""

import json
import shlex
import socket
from typing import NamedTuple

from ..api.served import ServedModel


class Example(NamedTuple):
    path: str
    body: dict[str, object]


EXAMPLES_BY_TASK = {
    "generate": Example(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    ),
    "embed": Example("/v1/embeddings", {"input": "Hello!"}),
    "rerank": Example("/v1/rerank", {"query": "A bird", "documents": ["A redpoll", "A red pole"]}),
}
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(models: list[ServedModel], listener: socket.socket, needs_key: bool) -> str:
    url = url_of(listener)
    lines = []
    for model in models:
        lines += describe_model(model)
    lines += [
        f"Back end  {models[0].loaded.backend}",
        f"Serving   {url}/v1",
        f"Try it    {url}/",
        "",
        example_command(models, url, needs_key),
    ]
    return "\n".join(lines)


def url_of(listener: socket.socket) -> str:
    """A URL at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = LOOPBACK_FOR_WILDCARD.get(host, host)
    is_ipv6 = ":" in host
    return f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"


def describe_model(model: ServedModel) -> list[str]:
    capacity = model.loaded.capacity
    cache = f"{capacity.num_blocks * capacity.block_size:,} tokens; context {model.max_context:,}"
    if model.max_context < model.loaded.wanted_context:
        cache += f", reduced from {model.loaded.wanted_context:,} to fit the cache"
    lines = [f"Model     {', '.join(model.names)}", f"Cache     {cache}"]
    ignored_keys = model.text.generation.not_applied(model.max_context)
    if ignored_keys:
        lines.append(f"Ignored   {', '.join(ignored_keys)} in the model's generation config")
    return lines


def example_command(models: list[ServedModel], url: str, needs_key: bool) -> str:
    """A curl command that calls the first model."""
    example = EXAMPLES_BY_TASK[models[0].loaded.task]
    body = example.body
    if len(models) > 1:
        body = {"model": models[0].name, **body}
    words = ["curl", shlex.quote(url + example.path)]
    if needs_key:
        words += ["-H", '"Authorization: Bearer $REDPOLL_API_KEY"']
    words += ["-d", shlex.quote(json.dumps(body))]
    return " ".join(words)
