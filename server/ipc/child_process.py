"""Both sides of a child process: the parent's handle on it, and the child's entry point.

The two exchange framed messages over a socket pair. The child ignores SIGINT and SIGTERM, and lives until its parent
kills it or the socket closes, so it neither dies under a parent that is draining nor outlives one that has crashed.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from .framing import Channel, FrameReader, frame

EXIT_WAIT_SECONDS = 10


class ChildProcess:
    """At first the parent may talk to it through `channel`, which blocks. After `connect`, it must use `send`."""

    def __init__(self, module: str, default_environment: dict[str, str] | None = None) -> None:
        """Start a module that calls `run_as_child`. Our own environment overrides the default one."""
        parent_end, child_end = socket.socketpair()
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_end.fileno())],  # -P: never import from the cwd
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=(default_environment or {}) | dict(os.environ),
            )
        self.channel = Channel(parent_end)
        self.transport: asyncio.Transport | None = None

    @property
    def has_exited(self) -> bool:
        return self.process.poll() is not None

    async def connect(self, on_messages: Callable[[list[Any]], None], on_lost: Callable[[], None]) -> None:
        """Hand the socket to the running event loop. `on_messages` gets an empty list if only part of one has come."""
        receiver = Receiver(self.channel.reader, on_messages, on_lost)
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_unix_connection(lambda: receiver, sock=self.channel.connection)

    def send(self, message: object) -> None:
        assert self.transport
        self.transport.write(frame(message))

    def kill(self) -> None:
        """For use on the event loop: it does not block, and `on_lost` follows even if the process cannot die."""
        self.process.kill()
        if self.transport:
            self.transport.abort()
        threading.Thread(target=self.process.wait, daemon=True).start()  # or it would stay as a zombie

    def kill_and_wait(self) -> None:
        """For use when no event loop is running."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may not die
            self.process.wait(EXIT_WAIT_SECONDS)


class Receiver(asyncio.Protocol):
    """Passes on what the event loop reads from a child's socket."""

    def __init__(
        self, reader: FrameReader, on_messages: Callable[[list[Any]], None], on_lost: Callable[[], None]
    ) -> None:
        self.reader = reader
        self.on_messages = on_messages
        self.on_lost = on_lost

    def data_received(self, data: bytes) -> None:
        self.on_messages(self.reader.feed(data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_lost()


def run_as_child(main: Callable[[Channel], None]) -> NoReturn:
    """Run `main` on the socket to the parent, and exit when it returns or the parent has gone."""
    # A signal to the whole group is the parent's to handle: it may want to finish its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with suppress(ConnectionError):
        main(channel)
    os._exit(0)  # a normal exit would wait for other threads, such as one that is compiling a grammar
