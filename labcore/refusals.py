"""Refusals. Each has a stable code, and a message that names the cause and the next step."""

from typing import Any


class Refusal(Exception):
    """`details` become further fields of the API's error, such as `next_start`."""

    status = 400
    code = "invalid"

    def __init__(self, message: str, *, code: str | None = None, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details

    @property
    def exit_status(self) -> int:
        return {400: 2, 403: 3, 409: 3}.get(self.status, 1)


class Invalid(Refusal):
    """The input is malformed, or asks for what does not exist."""


class Forbidden(Refusal):
    """Not the caller's, or against policy."""

    status = 403
    code = "forbidden"


class NotFound(Refusal):
    status = 404
    code = "not_found"


class Busy(Refusal):
    """The devices are taken, or the thing is no longer in a state that allows the action."""

    status = 409
    code = "busy"


class TooLarge(Refusal):
    status = 413
    code = "too_large"


class NoDatabase(Refusal):
    status = 503
    code = "unavailable"

    def __init__(self) -> None:
        message = "The server cannot reach its database. Try again shortly, and tell an admin if this lasts."
        super().__init__(message, retry_after=2)
