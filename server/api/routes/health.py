"""GET /health"""

from fastapi import APIRouter, Request

from ..errors import ApiError
from ..served import served_models

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    if not all(model.engine.is_healthy() for model in served_models(request)):
        raise ApiError("The engine is not making progress.", status=503)
    return {"status": "ok"}
