"""GET /v1/models, and one model by its name."""

from fastapi import APIRouter, Request

from ..request.fields import Json
from ..served import ServedModel, find_served, served_models

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    entries = [describe(model, name) for model in served_models(request) for name in model.names]
    return {"object": "list", "data": entries}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> Json:
    model = find_served(request, name)
    return describe(model, name or model.name)


def describe(model: ServedModel, name: str) -> Json:
    entry = {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "redpoll",
        "task": model.loaded.task,
        "max_model_len": model.max_context,
    }
    if not model.loaded.capacity.has_encoder:  # only then can it be inspected, by layer and head
        entry["num_layers"] = model.loaded.num_layers
        entry["num_heads"] = model.loaded.num_heads
    return entry
