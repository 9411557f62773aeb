"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from redpoll.server.api import chat, completions, models
from redpoll.server.api.errors import install_error_handlers
from redpoll.server.api.served import ServedModel


def create_app(served: list[ServedModel]) -> FastAPI:
    app = FastAPI(
        title="Redpoll",
        version=version("redpoll"),
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        telemetry={"logs": False},  # they would hold the prompts of requests that fail validation
    )
    app.state.models = served
    install_error_handlers(app)
    for module in (chat, completions, models):
        app.include_router(module.router)
    return app
