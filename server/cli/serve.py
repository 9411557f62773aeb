"""`redpoll serve`: start the engine, then serve HTTP until told to stop."""

import signal
import socket
import sys
from contextlib import closing
from ipaddress import ip_address

from ...model.checkpoint.locate import locate
from ...model.errors import StartupError
from ..cluster.deploy import deployed
from ..engine.grammar import use_deep_stacks
from ..ipc.engine_process import EngineProcess
from ..logs import configure_logging
from ..settings import Settings
from ..text.profile import read_texts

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
        if settings.replicas or settings.ray_address:
            serve_replicas(listener, names, settings)
        else:
            serve_engine_process(listener, names, settings)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error))
        reason = reason.partition(" (while")[0]  # create_server appends the address
        raise StartupError(f"cannot listen on {host} port {port}: {reason}; see --host and --port") from None


def drop_stalled_clients(listener: socket.socket, seconds: float) -> None:
    """Have Linux reset a connection whose client has stopped reading. That aborts its work like any disconnect."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = int(1000 * seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def check_exposure(listener: socket.socket, settings: Settings) -> None:
    address = listener.getsockname()[0]
    if ip_address(address).is_loopback or settings.api_key or settings.allow_anonymous:
        return
    raise StartupError(f"anyone who can reach {settings.host} could use it: set --api-key or --allow-anonymous")


def serve_engine_process(listener: socket.socket, names: list[list[str]], settings: Settings) -> None:
    # The process starts first, so that its imports overlap with ours, and with reading the models' tokenizers.
    with closing(EngineProcess(settings.step_timeout)) as engine:
        from .serve_http import serve_http

        if settings.backend == "cuda":
            engine.require_cuda()
        load = settings.load()
        texts = read_texts([source.folder for source in load.sources], settings.chat_template)
        engine.load(load)
        serve_http(engine, texts, names, listener, settings)


def serve_replicas(listener: socket.socket, names: list[list[str]], settings: Settings) -> None:
    from .serve_http import serve_http

    if settings.backend == "cuda" and not settings.ray_address:  # a cluster's cards are on other nodes
        with closing(EngineProcess(settings.step_timeout)) as probe:
            probe.require_cuda()
    texts = read_texts([locate(name).folder for name in settings.model], settings.chat_template)
    with deployed(settings) as engine:
        serve_http(engine, texts, names, listener, settings)
