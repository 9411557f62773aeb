"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from redpoll.server.api import chat, completions, models, tokens
from redpoll.server.api.access import Access, AccessMiddleware
from redpoll.server.api.errors import install_error_handlers
from redpoll.server.api.responses import routes as responses
from redpoll.server.api.responses.store import ResponseStore
from redpoll.server.api.served import ServedModel


def create_app(served: list[ServedModel], access: Access) -> FastAPI:
    app = FastAPI(
        title="Redpoll",
        version=version("redpoll"),
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        telemetry={"logs": False},  # they would hold the prompts of requests that fail validation
    )
    app.state.models = served
    app.state.responses = ResponseStore()
    install_error_handlers(app)
    app.add_middleware(AccessMiddleware, access=access)
    if access.origins:  # outermost, because a preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    for module in (chat, completions, responses, tokens, models):
        app.include_router(module.router)
    return app
