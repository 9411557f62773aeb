"""Stored responses: in memory, bounded in size and age, and private to a key."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from pydantic_core import from_json, to_json

from redpoll.server.api.errors import ApiError
from redpoll.server.api.limits import MAX_STORED_BYTES, STORED_SECONDS
from redpoll.server.api.schemas import Json


class Stored(NamedTuple):
    response: Json
    messages: list[Json]  # the whole conversation, so that it outlives the responses before it


class ResponseStore:
    """Entries are kept as JSON, so their size is what they really take."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock, self.size = clock, 0
        self.entries: OrderedDict[tuple[int, str], tuple[float, bytes]] = OrderedDict()  # oldest first

    def put(self, tenant: int, stored: Stored) -> None:
        self.entries[tenant, stored.response["id"]] = self.clock(), (data := to_json(stored))
        self.size += len(data)
        self._trim()

    def get(self, tenant: int, response_id: str, param: str | None = None) -> Stored:
        self._trim()
        if (tenant, response_id) not in self.entries:
            message = f"There is no such stored response. They are kept for up to {STORED_SECONDS // 3600} hours."
            code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
            raise ApiError(message, param, code, 400 if param else 404)
        return Stored(*from_json(self.entries[tenant, response_id][1]))

    def delete(self, tenant: int, response_id: str) -> None:
        self.get(tenant, response_id)
        self.size -= len(self.entries.pop((tenant, response_id))[1])

    def _trim(self) -> None:
        oldest_kept = self.clock() - STORED_SECONDS
        while self.entries and (self.size > MAX_STORED_BYTES or next(iter(self.entries.values()))[0] < oldest_kept):
            self.size -= len(self.entries.popitem(last=False)[1][1])
