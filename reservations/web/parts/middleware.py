"""What holds for every page: a strict Content-Security-Policy, and refusals shown as pages."""

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin

from labcore.refusals import Refusal
from reservations.services.core.locking import DATABASE_ERRORS, refusal_for

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADINGS = {403: "That is not allowed", 404: "That was not found"}


class PageMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        asker: HttpRequest | None = request
        if isinstance(exception, DATABASE_ERRORS):
            exception = refusal_for(exception)
            asker = None  # The page's frame would ask the database who it is.
        if not isinstance(exception, Refusal):
            return None
        context = {"heading": HEADINGS.get(exception.status, "That did not work"), "text": exception.message}
        return HttpResponse(render_to_string("pages/error.html", context, asker), status=exception.status)
