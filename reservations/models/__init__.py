"""The tables, with the questions that callers keep asking of them."""

from typing import TYPE_CHECKING

from reservations.models.bookings import Allocation, Maintenance, Reservation, Series, Session
from reservations.models.hosts import Device, Host, Slice
from reservations.models.incidents import HostEvent, Incident, Order
from reservations.models.lab import AuditRecord, Heartbeat, PolicySetting
from reservations.models.messages import Mail, Notice
from reservations.models.people import ApiToken, Link, Project, User
from reservations.models.usage import Sample

if TYPE_CHECKING:  # django-stubs crashes mypy on a ManyToManyField unless mypy finds this module early.
    import django.db.models.fields.related_descriptors  # noqa: F401

__all__ = [
    "Allocation",
    "ApiToken",
    "AuditRecord",
    "Device",
    "Heartbeat",
    "Host",
    "HostEvent",
    "Incident",
    "Link",
    "Mail",
    "Maintenance",
    "Notice",
    "Order",
    "PolicySetting",
    "Project",
    "Reservation",
    "Sample",
    "Series",
    "Session",
    "Slice",
    "User",
]
