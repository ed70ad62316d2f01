"""Refusals, in OpenAI's shape."""

from typing import Any

from headrace.errors import InputError, SettingError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        text = message.encode(errors="backslashreplace").decode()
        self.body: dict[str, Any] = {
            "error": {"message": text, "type": kind, "param": param, "code": code}
        }

    @property
    def headers(self) -> dict[str, str]:
        by_status = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return by_status.get(self.status, {})

    @staticmethod
    def busy(message: str) -> "ApiError":
        return ApiError(429, message, code="rate_limit_exceeded")

    @staticmethod
    def of(error: InputError) -> "ApiError":
        if isinstance(error, SettingError):
            return ApiError(400, str(error), error.name, error.code)
        return ApiError(400, str(error))
