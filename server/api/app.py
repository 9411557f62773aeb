"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from ..ipc.inspector_process import InspectorProcess
from .errors import ErrorBody, install_error_handlers
from .middleware.access import Access, AccessMiddleware
from .middleware.admission import AdmissionMiddleware
from .middleware.request_log import CallMiddleware
from .playground import routes as page
from .routes import chat, completions, inspect, metrics, models, tokens
from .routes import embeddings as encoding
from .routes.responses import routes as responses
from .routes.responses.store import ResponseStore
from .served import ServedModel


def create_app(served: list[ServedModel], access: Access, max_requests: int, client_timeout: float) -> FastAPI:
    app = FastAPI(
        title="Redpoll",
        version=version("redpoll"),
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}},
        telemetry={"logs": False},  # they would hold the prompts of requests that fail validation
    )
    app.state.models = served
    app.state.responses = ResponseStore()
    app.state.inspector = InspectorProcess()
    install_error_handlers(app)
    # A request meets these last to first.
    app.add_middleware(AdmissionMiddleware, max_requests=max_requests, client_timeout=client_timeout)
    app.add_middleware(AccessMiddleware, access=access)
    if access.origins:  # before the key is checked, because a preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    app.add_middleware(CallMiddleware)
    for module in (chat, completions, responses, encoding, inspect, tokens, models, metrics, page):
        app.include_router(module.router)
    return app
