"""The FastAPI application: its routes, its middleware and the state that they share."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from ..ipc.inspector_process import InspectorProcess
from .error_handlers import install_error_handlers
from .errors import ErrorBody
from .middleware.access import AccessMiddleware, AccessPolicy
from .middleware.admission import AdmissionMiddleware
from .middleware.request_log import RequestLogMiddleware
from .playground.routes import router as playground_router
from .routes import completions, health, inspect, metrics, models, tokens
from .routes.chat.routes import router as chat_router
from .routes.encoder import embeddings, rerank
from .routes.responses.routes import router as responses_router
from .routes.responses.store import ResponseStore
from .served import ServedModel

ROUTERS = [
    chat_router,
    completions.router,
    responses_router,
    embeddings.router,
    rerank.router,
    inspect.router,
    tokens.router,
    models.router,
    health.router,
    metrics.router,
    playground_router,
]


def create_app(served: list[ServedModel], access: AccessPolicy, max_requests: int, client_timeout: float) -> FastAPI:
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
    app.add_middleware(AccessMiddleware, policy=access)
    if access.origins:  # before the key is checked, because a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(RequestLogMiddleware)

    for router in ROUTERS:
        app.include_router(router)
    return app
