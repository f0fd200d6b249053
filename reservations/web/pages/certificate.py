from django.http import Http404, HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from reservations.config import tls


@require_safe
def ca_certificate(request: HttpRequest) -> HttpResponse:
    """Public, like any certificate. A joining host checks it against its pin before trusting it."""
    if pem := tls.ca_pem():
        return HttpResponse(pem, content_type="application/x-pem-file")
    raise Http404
