"""Errors in OpenAI's shape. They are short, and never echo the input."""

import re
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send


class ApiError(HTTPException):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status_code == 429 else kind
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return ErrorResponse(self)


class ErrorResponse(JSONResponse):
    """It puts its cause in the request's line of the log."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.body(), error.status_code, error.headers)
        self.notes = {"code": error.code or "none", "param": error.param or "none"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes, models = scope["call"].notes, scope["app"].state.models
        if len(models) == 1:
            notes.setdefault("model", models[0].names[0])
        notes.update(self.notes)
        await super().__call__(scope, receive, send)


def busy() -> ApiError:
    error = ApiError("The server's queue is full. Try again shortly.", code="queue_full", status=429)
    error.headers = {"Retry-After": "1"}
    return error


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """For the OpenAPI document."""

    error: ErrorDetail


def from_validation(problems: Sequence[Any]) -> ApiError:
    # Among a union's complaints, the deepest is about the form that the client meant.
    problem = max(problems[:20], key=lambda each: len(each["loc"]))
    path = [str(part) for part in problem["loc"]]
    if not path:
        return ApiError("The request body must be a JSON object.")
    # pydantic names a union's members in the path, and a dict's keys are the client's text.
    param = ".".join(part for part in path if re.fullmatch(r"(?!str$|int$|bool$|float$)[a-z0-9_]{1,40}", part))
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid '{param[:100]}': {message[:200]}.", param[:100])


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, RequestValidationError):
            error = from_validation([each | {"loc": each["loc"][1:]} for each in error.errors()])
        if isinstance(error, ApiError):
            return error.response()
        if isinstance(error, HTTPException):
            converted = ApiError(error.detail, status=error.status_code)
            converted.headers = error.headers
            return converted.response()
        return ApiError("The server failed to handle the request.", status=500).response()

    for kind in (RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
