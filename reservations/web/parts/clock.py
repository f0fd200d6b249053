"""The time and the zone in which a page is written."""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from django.http import HttpRequest
from django.utils import timezone

from labcore.refusals import Invalid
from labcore.words import time_text
from reservations.scheduling.parsing.zones import parse_zone
from reservations.services.core.actors import zone_of
from reservations.web.parts.access import visitor

ZONE_COOKIE = "labctl_zone"  # page.js sets it.


@dataclass(frozen=True)
class Clock:
    zone: ZoneInfo
    now: datetime

    def text(self, when: datetime) -> str:
        return time_text(when, self.zone, self.now)


def clock_of(request: HttpRequest) -> Clock:
    """The zone that a form was filled in under, else the account's, else the browser's, else the lab's."""
    actor = visitor(request)
    account = actor.user.time_zone if actor and actor.user else ""
    for name in (request.POST.get("tz"), request.GET.get("tz"), account, request.COOKIES.get(ZONE_COOKIE)):
        with contextlib.suppress(Invalid):
            return Clock(parse_zone(name or ""), timezone.now())
    return Clock(zone_of(None), timezone.now())
