"""Errors in OpenAI's shape. They are short, and never echo the input."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException

MAX_PROBLEMS_READ = 20
MAX_PARAM_LENGTH = 100
MAX_REASON_LENGTH = 200
FIELD_NAME = re.compile(r"[a-z0-9_]{1,40}")  # or a list's index
UNION_MEMBERS = {"str", "int", "bool", "float"}


class ApiError(HTTPException):
    """Raise one anywhere in a request to answer with it. `param` is the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param = param
        self.code = code

    @property
    def type(self) -> str:
        if self.status_code == 429:
            return "rate_limit_error"
        if self.status_code >= 500:
            return "server_error"
        return "invalid_request_error"

    def body(self) -> dict[str, Any]:
        return {"error": {"message": self.detail, "type": self.type, "param": self.param, "code": self.code}}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """For the OpenAPI document."""

    error: ErrorDetail


def busy() -> ApiError:
    message = "The server's queue is full. Try again shortly."
    return ApiError(message, code="queue_full", status=429, headers={"Retry-After": "1"})


def validation_error(problems: Sequence[Any]) -> ApiError:
    """Report one of the problems that pydantic found."""
    # Among a union's complaints, the deepest is about the form that the client meant.
    problem = max(problems[:MAX_PROBLEMS_READ], key=lambda problem: len(problem["loc"]))
    path = [str(part) for part in problem["loc"]]
    if not path:
        return ApiError("The request body must be a JSON object.")
    param = ".".join(filter(is_field_name, path))[:MAX_PARAM_LENGTH]
    reason = problem["msg"].removeprefix("Value error, ")[:MAX_REASON_LENGTH]
    return ApiError(f"Invalid '{param}': {reason}.", param)


def is_field_name(part: str) -> bool:
    """pydantic's path also holds the members of unions, and a dict's keys, which are the client's own text."""
    return part not in UNION_MEMBERS and FIELD_NAME.fullmatch(part) is not None
