"""Who may call: keys, hosts and origins. Every path is closed unless it is listed as open."""

import hmac
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ApiError
from ..playground import routes as page

OPEN_PATHS = {"/health", *page.FILES}


@dataclass(frozen=True)
class Access:
    keys: list[str]
    hosts: list[str]  # besides loopback; checked only when there is no key
    origins: list[str]

    def admit(self, headers: Headers) -> int:
        """Return the caller's tenant: the number of its key."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin and origin.lower().partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise ApiError("This origin is not allowed: see --cors-origin.", code="origin_not_allowed", status=403)
        if not self.keys:
            # A page on any site can point its own name at this address, and so count as the same origin.
            name = host.rpartition("]")[0].lstrip("[") or host.partition(":")[0]
            if not is_loopback(name) and not {name, "*"} & {each.lower() for each in self.hosts}:
                message = "This Host is not allowed without a key: see --api-key and --allowed-host."
                raise ApiError(message, code="host_not_allowed", status=403)
            return 0
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in self.keys]
        if scheme.lower() != "bearer" or not any(matches):
            error = ApiError("Send a valid key as 'Authorization: Bearer KEY'.", code="invalid_api_key", status=401)
            error.headers = {"WWW-Authenticate": "Bearer"}
            raise error
        return matches.index(True)


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS:
            try:
                scope["call"].tenant = self.access.admit(Headers(scope=scope))
            except ApiError as error:
                return await error.response()(scope, receive, send)
        await self.app(scope, receive, send)
