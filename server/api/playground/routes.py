"""GET / and the static files of the playground."""

from importlib.resources import files
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)


class StaticFile(NamedTuple):
    name: str
    media_type: str


FILES = {
    "/": StaticFile("index.html", "text/html"),
    "/static/style.css": StaticFile("style.css", "text/css"),
    "/static/common.js": StaticFile("common.js", "text/javascript"),
    "/static/generate.js": StaticFile("generate.js", "text/javascript"),
    "/static/inspect.js": StaticFile("inspect.js", "text/javascript"),
}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def serve_file(request: Request) -> Response:
    file = FILES[request.scope["route"].path]
    content = (files("redpoll.server.api.playground") / file.name).read_bytes()
    return Response(content, media_type=file.media_type, headers=HEADERS)


for path in FILES:
    router.add_api_route(path, serve_file)
