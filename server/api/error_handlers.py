"""Answer any exception with an error in OpenAI's shape."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .errors import ApiError, validation_error
from .record import record_of


class ErrorResponse(JSONResponse):
    """Sends an error, and notes its cause for the request's line in the log."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.body(), error.status_code, error.headers)
        self.log_fields = {"code": error.code or "none", "param": error.param or "none"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_fields = record_of(scope).log_fields
        models = scope["app"].state.models
        if len(models) == 1:
            log_fields.setdefault("model", models[0].name)
        log_fields.update(self.log_fields)
        await super().__call__(scope, receive, send)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        # FastAPI starts each path with where the field was, such as "query".
        problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
        return validation_error(problems)
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code, headers=error.headers)
    return ApiError("The server failed to handle the request.", status=500)


async def handle_error(request: Request, error: Exception) -> ErrorResponse:
    return ErrorResponse(as_api_error(error))


def install_error_handlers(app: FastAPI) -> None:
    # The first two are named to replace FastAPI's own handlers.
    for error_class in (RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_class, handle_error)
