"""GET /v1/models and /health"""

from typing import Any

from fastapi import APIRouter, Request

from ..errors import ApiError
from ..served import ServedModel, find_served, served_models

router = APIRouter()


def describe(model: ServedModel, name: str) -> dict[str, Any]:
    loaded, standard = model.loaded, {"id": name, "object": "model", "created": model.created, "owned_by": "redpoll"}
    inspectable = (
        {} if loaded.capacity.has_encoder else {"num_layers": loaded.num_layers, "num_heads": loaded.num_heads}
    )
    return standard | {"task": loaded.task, "max_model_len": loaded.capacity.max_context} | inspectable


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [describe(m, name) for m in served_models(request) for name in m.names]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> dict[str, Any]:
    model = find_served(request, name)
    return describe(model, name or model.names[0])


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    if not all(model.engine.is_healthy() for model in served_models(request)):
        raise ApiError("The engine is not making progress.", status=503)
    return {"status": "ok"}
