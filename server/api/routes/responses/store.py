"""Stored responses: in memory, bounded in size and age, and private to a key."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from ...errors import ApiError
from ...limits import MAX_STORED_BYTES, STORED_SECONDS


class Stored(NamedTuple):
    """As JSON, so that its size is what it really takes."""

    response: bytes
    items: bytes  # its output, without logprobs
    messages: bytes  # the whole conversation, so that it outlives the responses before it

    @property
    def size(self) -> int:
        return sum(map(len, self))


class ResponseStore:
    """Safe to call from several threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock, self.size, self.lock = clock, 0, threading.RLock()
        self.entries: OrderedDict[tuple[int, str], tuple[float, Stored]] = OrderedDict()  # oldest first

    def put(self, tenant: int, response_id: str, stored: Stored) -> None:
        with self.lock:
            self.entries[tenant, response_id] = self.clock(), stored
            self.size += stored.size
            self._trim()

    def get(self, tenant: int, response_id: str, param: str | None = None) -> Stored:
        with self.lock:
            self._trim()
            if (tenant, response_id) in self.entries:
                return self.entries[tenant, response_id][1]
        message = f"There is no such stored response. They are kept for up to {STORED_SECONDS // 3600} hours."
        code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
        raise ApiError(message, param, code, 400 if param else 404)

    def delete(self, tenant: int, response_id: str) -> None:
        with self.lock:
            self.size -= self.get(tenant, response_id).size
            del self.entries[tenant, response_id]

    def _trim(self) -> None:
        oldest_kept = self.clock() - STORED_SECONDS
        while self.entries and (self.size > MAX_STORED_BYTES or next(iter(self.entries.values()))[0] < oldest_kept):
            self.size -= self.entries.popitem(last=False)[1][1].size
