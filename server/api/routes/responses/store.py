"""Stored responses: in memory, bounded in size and age, and private to a key."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from ...errors import ApiError
from ...limits import HOUR, MAX_STORED_BYTES, STORED_SECONDS


class Stored(NamedTuple):
    """A response, kept as JSON so that its size is what it really takes."""

    response: bytes
    items: bytes  # its output, without logprobs
    messages: bytes  # the whole conversation, so that it outlives the responses before it

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + len(self.messages)


class Entry(NamedTuple):
    stored_at: float
    stored: Stored


class ResponseStore:
    """Safe to call from several threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        self.entries: OrderedDict[tuple[int, str], Entry] = OrderedDict()  # by tenant and id, oldest first
        self.size = 0

    def put(self, tenant: int, response_id: str, stored: Stored) -> None:
        with self.lock:
            self.entries[tenant, response_id] = Entry(self.clock(), stored)
            self.size += stored.size
            self._evict()

    def get(self, tenant: int, response_id: str, param: str | None = None) -> Stored:
        """`param` is the field that named the response, or None if the URL did."""
        with self.lock:
            self._evict()
            entry = self.entries.get((tenant, response_id))
        if entry is None:
            raise not_stored(param)
        return entry.stored

    def delete(self, tenant: int, response_id: str) -> None:
        with self.lock:
            stored = self.get(tenant, response_id)  # this may evict others, and so change the size
            del self.entries[tenant, response_id]
            self.size -= stored.size

    def _evict(self) -> None:
        """Drop the oldest entries, until the rest fit and none has expired."""
        expired_before = self.clock() - STORED_SECONDS
        while self.entries:
            key, oldest = next(iter(self.entries.items()))
            if self.size <= MAX_STORED_BYTES and oldest.stored_at >= expired_before:
                return
            del self.entries[key]
            self.size -= oldest.stored.size


def not_stored(param: str | None) -> ApiError:
    message = f"There is no such stored response. They are kept for up to {STORED_SECONDS // HOUR} hours."
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(message, param, code=code, status=400 if param else 404)
