"""`redpoll serve`: start the engine, then serve HTTP until told to stop."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import uvloop

from ...model.checkpoint.locate import locate
from ...model.errors import StartupError
from ..api.app import create_app
from ..api.http_server import HttpServer, drop_stalled_clients
from ..api.middleware.access import AccessPolicy, is_loopback
from ..api.served import ServedModel
from ..cluster.deploy import deployed
from ..engine.grammar import use_deep_stacks
from ..ipc.engine_process import EngineProcess
from ..ipc.link import EngineLink
from ..logs import configure_logging
from ..settings import Settings
from ..text.profile import TextProfile, read_texts
from .banner import banner

SIGTERM_STATUS = 128 + signal.SIGTERM  # as a shell reports it
LISTEN_BACKLOG = 2048


def serve(settings: Settings) -> None:
    configure_logging(settings.log_format)
    use_deep_stacks()
    # Until HTTP is up and takes over the signal, exit by an exception, so that no child is left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_STATUS))
    # The port first: a busy one should not cost a download.
    with listen(settings.host, settings.port) as listener:
        check_exposure(listener, settings)
        drop_stalled_clients(listener, settings.client_timeout)
        names = settings.names()
        start = start_replicas if settings.replicas or settings.ray_address else start_engine_process
        with start(settings) as (engine, texts):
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
            uvloop.run(serve_http(models, engine, listener, settings))


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error))
        reason = reason.partition(" (while")[0]  # create_server appends the address
        raise StartupError(f"cannot listen on {host} port {port}: {reason}; see --host and --port") from None


def check_exposure(listener: socket.socket, settings: Settings) -> None:
    address = listener.getsockname()[0]
    if is_loopback(address) or settings.api_key or settings.allow_anonymous:
        return
    raise StartupError(f"anyone who can reach {settings.host} could use it: set --api-key or --allow-anonymous")


@contextmanager
def start_engine_process(settings: Settings) -> Iterator[tuple[EngineLink, list[TextProfile]]]:
    # The process starts first, so that its imports overlap with finding the models and reading their tokenizers.
    with closing(EngineProcess(settings.step_timeout)) as engine:
        if settings.backend == "cuda":
            engine.require_cuda()
        load = settings.load()
        texts = read_texts([source.folder for source in load.sources], settings.chat_template)
        engine.load(load)
        yield engine, texts


@contextmanager
def start_replicas(settings: Settings) -> Iterator[tuple[EngineLink, list[TextProfile]]]:
    if settings.backend == "cuda" and not settings.ray_address:  # a cluster's cards are on other nodes
        with closing(EngineProcess(settings.step_timeout)) as probe:
            probe.require_cuda()
    texts = read_texts([locate(name).folder for name in settings.model], settings.chat_template)
    with deployed(settings) as engine:
        yield engine, texts


async def serve_http(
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
