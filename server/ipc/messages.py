"""The messages between the HTTP process and the engine's, and how they cross a socket."""

import pickle
import select
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...model.batch import Capacity, Task
from ...model.checkpoint.locate import Source
from ...model.options import BackendOptions, Quantization
from ..engine.protocol import Update
from ..logs import LogFormat

Tally = Counter[tuple[int, str]]  # by model and name


@dataclass(frozen=True)
class Load:
    """The first message to the engine. After it come lists of Request, and Abort."""

    sources: list[Source]
    options: BackendOptions
    speculate: bool
    draft: Source | None  # for the first model
    log_format: LogFormat


@dataclass(frozen=True)
class Abort:
    ids: list[int]


@dataclass(frozen=True)
class Loaded:
    """The engine's first message is one of these for each model, or a StartupError. After it come Reports."""

    backend: str
    vocab_size: int
    capacity: Capacity
    wanted_context: int  # more than the capacity's if that had to shrink
    task: Task
    output_width: int
    start_token: int | None
    num_layers: int
    num_heads: int
    quantize: Quantization


@dataclass(frozen=True)
class Report:
    """Sent at least once a second while the engine works, and whenever it falls idle."""

    updates: list[Update]
    levels: Tally
    counts: Tally  # since the last Report


def frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(4) + payload


def unframe(buffer: bytearray) -> list[Any]:
    """Take the whole messages off the front of a buffer."""
    messages = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
        messages.append(pickle.loads(buffer[4:end]))
        del buffer[:end]
    return messages


class Channel:
    """One end of the socket, for code that may block."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.buffer = connection, bytearray()
        self.poller = select.poll()
        self.poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self.connection.sendall(frame(message))

    def receive(self, timeout: float | None) -> list[Any]:
        """All the messages that have come, waiting up to `timeout` seconds for the first."""
        messages: list[Any] = []
        while self.poller.poll(0 if messages else timeout and 1000 * timeout):
            if not (data := self.connection.recv(1 << 16)):
                if messages:
                    break
                raise ConnectionResetError
            self.buffer += data
            messages += unframe(self.buffer)
        return messages
