"""Errors in OpenAI's format."""

from __future__ import annotations

import re
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error response. `param` names the invalid field."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status

    @classmethod
    def from_validation_error(cls, error: ValidationError) -> ApiError:
        """Describe the first validation error, without quoting the request."""
        first_error = error.errors(include_input=False)[0]
        parts = (
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in first_error["loc"]
        )
        param = "".join(parts).lstrip(".")
        reason = first_error["msg"].removeprefix("Value error, ")
        if not param and (setting := re.match(r"(\w+)=", reason)):  # From a model validator.
            return cls(reason, setting[1])
        return cls(f"{param}: {reason}" if param else reason, param or None)

    def rename_fields(self, field_aliases: dict[str, str]) -> ApiError:
        """Return a copy that uses the client's field names."""
        message, param = self.message, self.param
        for name, alias in field_aliases.items():
            message = re.sub(rf"\b{name}(?==)|^{name}(?=[:.])", alias, message)
            param = param and re.sub(rf"^{name}(?=$|\.)", alias, param)
        return ApiError(message, param, self.status)

    def to_dict(self) -> dict[str, Any]:
        default_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": self.message,
                "type": _TYPES.get(self.status, default_type),
                "param": self.param,
                "code": self.status,
            }
        }

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.to_dict(), self.status, _HEADERS.get(self.status))
