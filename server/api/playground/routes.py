"""The playground at /."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)
FILES = {
    "/": ("index.html", "text/html"),
    "/static/style.css": ("style.css", "text/css"),
    **{f"/static/{name}.js": (f"{name}.js", "text/javascript") for name in ("common", "generate", "inspect")},
}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def serve_file(request: Request) -> Response:
    name, kind = FILES[request.scope["route"].path]
    return Response((files("redpoll.server.api.playground") / name).read_bytes(), media_type=kind, headers=HEADERS)


for path in FILES:
    router.add_api_route(path, serve_file)
