"""The HTTP process's handle on the engine's."""

import asyncio
import itertools
import socket
import subprocess
import sys
from collections.abc import Callable

from redpoll.model.errors import StartupError
from redpoll.server.channel import Abort, Channel, Load, Loaded, frame, unframe
from redpoll.server.engine.protocol import Request, Update

Listener = Callable[[Update], None]


class EngineClient(asyncio.Protocol):
    def __init__(self, load: Load) -> None:
        """Start the engine's process, which then loads the model."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "redpoll.server.worker", str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self.channel = Channel(ours)
        self.channel.send(load)
        self.ids = itertools.count()
        self.listeners: dict[int, Listener] = {}
        self.lost = asyncio.Event()

    def wait_until_loaded(self) -> Loaded:
        try:
            message = self.channel.receive(None)[0]
        except ConnectionError:
            status = self.process.wait()
            cause = "was killed, most likely for lack of memory" if status == -9 else f"exited with status {status}"
            raise StartupError(f"the engine {cause} while it loaded the model") from None
        if isinstance(message, StartupError):
            raise message
        return message

    async def connect(self) -> None:
        """Hand the socket to the running event loop."""
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_unix_connection(lambda: self, sock=self.channel.connection)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """The listener hears each request's updates, up to its last or until it is aborted."""
        self.listeners.update((request.id, listener) for request in requests)
        if self.lost.is_set():
            self.connection_lost(None)
        else:
            self.transport.write(frame(requests))

    def abort(self, ids: list[int]) -> None:
        if live := [each for each in ids if self.listeners.pop(each, None)]:
            self.transport.write(frame(Abort(live)))

    def data_received(self, data: bytes) -> None:
        self.channel.buffer += data
        for updates in unframe(self.channel.buffer):
            self._deliver(updates)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        self._deliver([Update(each, None, None, "error", None) for each in self.listeners])

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if listener := (self.listeners.pop if update.finish else self.listeners.get)(update.id, None):
                listener(update)
