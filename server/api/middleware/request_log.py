"""One HTTP request's record: its id, its caller, and its line in the log."""

import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..routes import metrics

log = logging.getLogger("redpoll.requests")
CLIENT_LEFT = 499
METHODS = {"GET", "POST", "DELETE", "OPTIONS", "HEAD"}


@dataclass
class Call:
    id: str
    started: float = field(default_factory=time.monotonic)
    tenant: int = 0  # the number of its key. Tenants share nothing that could tell one about another's text
    status: int = CLIENT_LEFT
    notes: dict[str, int | str] = field(default_factory=dict)

    def note_model(self, name: object) -> None:
        """A name that is not served is the client's text, so it is logged only if it looks like a model's."""
        if isinstance(name, str) and name:
            self.notes["model"] = name if re.fullmatch(r"[A-Za-z0-9._:/@~+-]{1,200}", name) else "other"


def call_of(request: Request) -> Call:
    return request.scope["call"]


class CallMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        scope["call"] = call = Call(given if re.fullmatch(r"[A-Za-z0-9._-]{1,64}", given) else secrets.token_hex(12))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", call.id.encode())]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:
            call.status = 500
            raise
        finally:
            # The path and the method are the client's text, so only known ones are named.
            route = getattr(scope.get("route"), "path", "other")
            metrics.REQUESTS.labels(route, call.status).inc()
            if route not in ("/health", "/metrics") or call.status != 200:
                method = scope["method"] if scope["method"] in METHODS else "other"
                fields = {"id": call.id, "method": method, "route": route, "status": call.status, "key": call.tenant}
                fields |= {"ms": round(1000 * (time.monotonic() - call.started)), **call.notes}
                log.info("request", extra={"fields": fields})
