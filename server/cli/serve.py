"""`redpoll serve`: start the engine, then serve HTTP until told to stop."""

import asyncio
import gc
import json
import shlex
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import uvloop

from ...model.checkpoint.locate import locate
from ...model.errors import StartupError
from ..api.app import create_app
from ..api.http_server import HttpServer, drop_stalled_clients
from ..api.middleware.access import Access, is_loopback
from ..api.served import ServedModel
from ..cluster.deploy import deployed
from ..engine.grammar import use_deep_stacks
from ..ipc.engine_process import EngineProcess
from ..ipc.link import EngineLink
from ..logs import configure_logging
from ..settings import Settings
from ..text.profile import read_texts

EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "A bird", "documents": ["A redpoll", "A red pole"]}),
}


def serve(settings: Settings) -> None:
    configure_logging(settings.log_format)
    use_deep_stacks()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # until HTTP is up, so that no child is left behind
    # The port first: a busy one should not cost a download.
    with listen(settings.host, settings.port) as listener, ExitStack() as stack:
        if not (is_loopback(listener.getsockname()[0]) or settings.api_key or settings.allow_anonymous):
            raise StartupError(f"anyone who can reach {settings.host} could use it: set --api-key or --allow-anonymous")
        drop_stalled_clients(listener, settings.client_timeout)
        names = settings.names()
        engine: EngineLink
        if settings.replicas or settings.ray_address:
            texts = read_texts([locate(name).folder for name in settings.model], settings.chat_template)
            engine = stack.enter_context(deployed(settings))
        else:
            engine = client = stack.enter_context(closing(EngineProcess(settings.step_timeout)))
            load = settings.load()
            texts = read_texts([source.folder for source in load.sources], settings.chat_template)
            client.load(load)
        models = [
            ServedModel(index, names[index], text, engine, settings.max_requests, settings.truncate)
            for index, text in enumerate(texts)
        ]
        uvloop.run(run(models, engine, listener, settings))


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {reason}; see --host and --port") from None


async def run(models: list[ServedModel], engine: EngineLink, listener: socket.socket, settings: Settings) -> None:
    # A thread for each request that needs one, so that none waits for another's.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(settings.max_requests + 1))
    await engine.connect()
    access = Access(settings.api_key, settings.allowed_host, settings.cors_origin)
    app = create_app(models, access, settings.max_requests, settings.client_timeout)
    gc.freeze()
    print(banner(models, listener, bool(settings.api_key)), flush=True)
    await HttpServer(app, [engine], settings.drain_seconds).serve([listener])
    if engine.lost.is_set():
        raise StartupError(engine.why_lost)


def banner(models: list[ServedModel], listener: socket.socket, has_key: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines = []
    for model in models:
        capacity = model.loaded.capacity
        lines.append(f"Model     {', '.join(model.names)}")
        cache = f"Cache     {capacity.num_blocks * capacity.block_size:,} tokens; context {capacity.max_context:,}"
        wanted = model.loaded.wanted_context
        lines.append(cache + f", reduced from {wanted:,} to fit the cache" * (capacity.max_context < wanted))
        if ignored := model.text.generation.not_applied(capacity.max_context):
            lines.append(f"Ignored   {', '.join(ignored)} in the model's generation config")
    path, body = EXAMPLES[models[0].loaded.task]
    data = json.dumps(({"model": models[0].names[0]} if len(models) > 1 else {}) | body)
    key = ' -H "Authorization: Bearer $REDPOLL_API_KEY"' if has_key else ""
    lines += [f"Back end  {models[0].loaded.backend}", f"Serving   {url}/v1", f"Try it    {url}/", ""]
    return "\n".join([*lines, f"curl {shlex.quote(url + path)}{key} -d {shlex.quote(data)}"])
