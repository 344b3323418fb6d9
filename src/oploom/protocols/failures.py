"""Errors, in the shape that each protocol gives them."""

from dataclasses import dataclass
from typing import Any

from oploom.errors import (
    ConstraintError,
    OploomError,
    OutOfMemoryError,
    PromptTooLongError,
    RequestError,
)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(eq=False)
class Failure(OploomError):
    """Why a request gets no answer. `param` is the field at fault."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def __str__(self) -> str:
        return self.message

    @staticmethod
    def of(error: OploomError) -> "Failure":
        match error:
            case Failure():
                return error
            case PromptTooLongError():
                return Failure(400, str(error), code="context_length_exceeded")
            case RequestError() | ConstraintError():
                return Failure(400, str(error))
        return Failure(503 if isinstance(error, OutOfMemoryError) else 500, str(error))

    def body(self, url: str) -> dict[str, Any]:
        """The error as the protocol of `url` spells it."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        if url.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = "server_error" if self.status >= 500 else kind
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def invalid(param: str, problem: str) -> Failure:
    return Failure(400, f"{param} {problem}", param)


def too_large(limit: int) -> Failure:
    return Failure(413, f"The request's body is over the limit of {limit >> 20} MiB.")
