"""Every failure as {"code", "message", ...}."""

import logging
from collections.abc import Iterator
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework import exceptions
from rest_framework.response import Response

from labcore.refusals import Refusal
from reservations.services.core.locking import DATABASE_ERRORS, refusal_for

logger = logging.getLogger(__name__)
MOST_FIELD_ERRORS = 5


def answer_for(error: Exception, context: dict[str, Any]) -> Response:
    """DRF's exception handler."""
    if isinstance(error, DATABASE_ERRORS):
        logger.warning("The database did not answer: %s", error)
        error = refusal_for(error)
    if isinstance(error, Refusal):
        return _error(error.status, error.code, error.message, error.details)
    if isinstance(error, exceptions.ValidationError):
        return _error(400, "invalid", " ".join(list(_sentences(error.detail))[:MOST_FIELD_ERRORS]))
    if isinstance(error, SuspiciousOperation):
        return _error(400, "invalid", str(error))
    if isinstance(error, exceptions.APIException):
        code = "forbidden" if error.status_code == 403 else error.default_code
        return _error(error.status_code, code, str(error.detail))
    logger.error("%s failed", context["request"].path, exc_info=error)
    return _error(500, "server_error", "The server failed. Tell an admin: its log has the cause.")


@csrf_exempt
def no_route(request: HttpRequest) -> JsonResponse:
    message = "There is no such route. Routes end in a slash, and /api/v1/docs/ lists them."
    return JsonResponse({"code": "not_found", "message": message}, status=404)


def _error(status: int, code: str, message: str, details: dict[str, Any] | None = None) -> Response:
    body = {"code": code, "message": message, **(details or {})}
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status == 409:
        body.setdefault("next_start", None)
    if "retry_after" in body:
        headers["Retry-After"] = str(body["retry_after"])
    return Response(body, status=status, headers=headers)


def _sentences(detail: object, field: str = "") -> Iterator[str]:
    if isinstance(detail, dict):
        for name, inner in detail.items():
            yield from _sentences(
                inner, field if name == "non_field_errors" else f"{field}.{name}".strip(".")
            )
    elif isinstance(detail, list):
        for inner in detail:
            yield from _sentences(inner, field)
    else:
        yield f"{field}: {detail}" if field else str(detail)
