"""How messages cross a socket: each is pickled, and sent after its length."""

import pickle
import select
import socket
from typing import Any

HEADER_BYTES = 4
READ_BYTES = 64 << 10  # at a time


def frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


class FrameReader:
    """Turns bytes back into messages, wherever the socket happened to cut them."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that `data` completes."""
        self.buffer += data
        messages = []
        while len(self.buffer) >= HEADER_BYTES:
            end = HEADER_BYTES + int.from_bytes(self.buffer[:HEADER_BYTES])
            if len(self.buffer) < end:
                break
            messages.append(pickle.loads(self.buffer[HEADER_BYTES:end]))
            del self.buffer[:end]
        return messages


class Channel:
    """One end of the socket, for code that may block."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.reader = FrameReader()
        self.poller = select.poll()
        self.poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self.connection.sendall(frame(message))

    def receive(self, timeout: float | None = None) -> list[Any]:
        """All the messages that have come. It waits for the first: up to `timeout` seconds, or else for ever.

        Once the other end has closed and nothing is left to return, it raises a ConnectionError.
        """
        wait_ms = None if timeout is None else 1000 * timeout
        messages: list[Any] = []
        while self.poller.poll(0 if messages else wait_ms):
            data = self.connection.recv(READ_BYTES)
            if data:
                messages += self.reader.feed(data)
            elif messages:
                break
            else:
                raise ConnectionResetError
        return messages
