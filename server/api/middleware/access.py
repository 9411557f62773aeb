"""Who may call: keys, hosts and origins. Every path is closed unless it is listed as open."""

import hmac
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..error_handlers import ErrorResponse
from ..errors import ApiError
from ..playground.routes import FILES
from ..record import record_of

OPEN_PATHS = {"/health", *FILES}
ANONYMOUS_TENANT = 0


@dataclass(frozen=True)
class AccessPolicy:
    keys: list[str]
    hosts: list[str]  # besides loopback; checked only when there is no key
    origins: list[str]

    def admit(self, headers: Headers) -> int:
        """Return the caller's tenant, which is the number of its key, or refuse it."""
        host = headers.get("host", "").lower()
        self._check_origin(headers.get("origin"), host)
        if self.keys:
            return self._find_key(headers.get("authorization", ""))
        self._check_host(host)
        return ANONYMOUS_TENANT

    def _check_origin(self, origin: str | None, host: str) -> None:
        if not origin:
            return
        _, _, origin_host = origin.lower().partition("://")
        if origin_host == host or origin in self.origins or "*" in self.origins:
            return
        raise ApiError("This origin is not allowed: see --cors-origin.", code="origin_not_allowed", status=403)

    def _check_host(self, host: str) -> None:
        """Stop DNS rebinding: a page on any site can point its own name here, and so count as the same origin."""
        name = without_port(host)
        allowed = {allowed_host.lower() for allowed_host in self.hosts}
        if is_loopback(name) or name in allowed or "*" in allowed:
            return
        message = "This Host is not allowed without a key: see --api-key and --allowed-host."
        raise ApiError(message, code="host_not_allowed", status=403)

    def _find_key(self, authorization: str) -> int:
        scheme, _, credentials = authorization.partition(" ")
        given = credentials.strip().encode("latin-1")  # the bytes that were sent
        # Every key is compared, so that the time taken says nothing about any of them.
        matches = [hmac.compare_digest(given, key.encode()) for key in self.keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "Send a valid key as 'Authorization: Bearer KEY'."
            raise ApiError(message, code="invalid_api_key", status=401, headers={"WWW-Authenticate": "Bearer"})
        return matches.index(True)


def without_port(host: str) -> str:
    """The name in a Host header, such as `localhost:8000` or `[::1]:8000`."""
    ipv6_address = host.rpartition("]")[0].lstrip("[")
    return ipv6_address or host.partition(":")[0]


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


class AccessMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self.app = app
        self.policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS:
            try:
                record_of(scope).tenant = self.policy.admit(Headers(scope=scope))
            except ApiError as error:
                await ErrorResponse(error)(scope, receive, send)
                return
        await self.app(scope, receive, send)
