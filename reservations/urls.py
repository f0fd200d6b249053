from django.urls import include, path

from reservations.web.pages import monitoring
from reservations.web.pages.certificate import ca_certificate

urlpatterns = [
    path("healthz", monitoring.healthz),
    path("metrics", monitoring.metrics),
    path("ca.pem", ca_certificate),
    path("api/v1/", include("reservations.api.urls")),
    path("", include("reservations.web.account.urls")),
    path("admin/", include("reservations.web.admin.urls")),
    path("", include("reservations.web.urls")),
]
