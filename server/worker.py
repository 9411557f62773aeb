"""The engine's process. It lives for as long as the socket to the HTTP process is open."""

import gc
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from redpoll.model.architectures import build_program
from redpoll.model.backends import choose_backend, create_backend
from redpoll.model.checkpoint import Checkpoint
from redpoll.model.errors import StartupError
from redpoll.server.channel import Abort, Channel, Load, Loaded
from redpoll.server.engine.engine import Engine
from redpoll.server.engine.protocol import Request, Update


def run(channel: Channel) -> None:
    load: Load = channel.receive(wait=True)[0]
    try:
        program = build_program(Checkpoint(load.folder))
        engine = Engine(create_backend(program, load.options), program.vocab_size, load.speculate)
    except StartupError as error:
        channel.send(error)
        return
    channel.send(Loaded(choose_backend(load.options.backend), program.vocab_size, engine.backend.capacity))
    gc.freeze()  # a full collection of torch's and numba's objects would stall every stream
    while True:
        updates = []
        for message in channel.receive(wait=not engine.busy):
            if isinstance(message, Abort):
                for request_id in message.ids:
                    engine.abort(request_id)
            else:
                updates += add(engine, message)
        if updates := updates + engine.step():
            channel.send(updates)


def add(engine: Engine, requests: list[Request]) -> list[Update]:
    """Return an update for each request that could not be added."""
    failures = []
    for request in requests:
        try:
            engine.add(request)
        except Exception:
            logging.exception("the engine refused a request")
            failures.append(Update(request.id, None, None, "error", None))
    return failures


if __name__ == "__main__":
    # A signal to the whole group is the HTTP process's to handle: it may want to finish its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ConnectionError):
        run(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)
