"""Give each request an id and a record, and count and log it when it ends."""

import logging
import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import metrics
from ..record import SCOPE_KEY, RequestRecord
from ..reply.ids import new_id

log = logging.getLogger("redpoll.requests")

REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
KNOWN_METHODS = {"GET", "POST", "DELETE", "OPTIONS", "HEAD"}
POLLED_ROUTES = {"/health", "/metrics"}  # logged only when they fail


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(choose_id(scope))
        scope[SCOPE_KEY] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:
            record.status = 500
            raise
        finally:
            count_and_log(scope, record)


def choose_id(scope: Scope) -> str:
    """The client's own id, if it is safe to log."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else new_id()


def count_and_log(scope: Scope, record: RequestRecord) -> None:
    # The path and the method are the client's text, so only known ones are named.
    route = getattr(scope.get("route"), "path", "other")
    method = scope["method"] if scope["method"] in KNOWN_METHODS else "other"
    metrics.REQUESTS.labels(route, record.status).inc()
    if route in POLLED_ROUTES and record.status == 200:
        return
    fields = {
        "id": record.id,
        "method": method,
        "route": route,
        "status": record.status,
        "key": record.tenant,
        "ms": round(1000 * (time.monotonic() - record.started)),
        **record.log_fields,
    }
    log.info("request", extra={"fields": fields})
