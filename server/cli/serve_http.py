"""The second half of `redpoll serve`: answer HTTP for an engine that is ready, until told to stop."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor

import uvloop

from ...model.errors import StartupError
from ..api.app import create_app
from ..api.http_server import HttpServer
from ..api.middleware.access import AccessPolicy
from ..api.served import ServedModel
from ..ipc.link import EngineLink
from ..settings import Settings
from ..text.profile import TextProfile
from .banner import banner


def serve_http(
    engine: EngineLink, texts: list[TextProfile], names: list[list[str]], listener: socket.socket, settings: Settings
) -> None:
    """`texts` and `names` are by model."""
    models = [
        ServedModel(
            index=index,
            names=names[index],
            text=text,
            engine=engine,
            max_requests=settings.max_requests,
            truncates=settings.truncate,
        )
        for index, text in enumerate(texts)
    ]
    uvloop.run(serve_models(models, engine, listener, settings))


async def serve_models(
    models: list[ServedModel], engine: EngineLink, listener: socket.socket, settings: Settings
) -> None:
    # A thread for each request that needs one, so that none waits for another's.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(settings.max_requests + 1))
    await engine.connect()
    access = AccessPolicy(keys=settings.api_key, hosts=settings.allowed_host, origins=settings.cors_origin)
    app = create_app(models, access, max_requests=settings.max_requests, client_timeout=settings.client_timeout)
    gc.freeze()  # what exists now lives for good, so collections need not pause to walk it
    print(banner(models, listener, needs_key=bool(settings.api_key)), flush=True)
    await HttpServer(app, [engine], settings.drain_seconds).serve([listener])
    if engine.lost.is_set():
        raise StartupError(engine.why_lost)
