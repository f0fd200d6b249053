"""For tests that read pages in this process."""

import html
import re
from datetime import timedelta

from django.utils import timezone
from django.utils.html import strip_tags

from labcore.requests import parse_request
from reservations.services.booking import reserving
from reservations.services.booking.drafts import Booking
from tests.server.world import NOW

HOUR = timedelta(hours=1)


def words(response):
    return " ".join(html.unescape(strip_tags(response.text)).split())


def offered(response):
    return [html.unescape(value) for value in re.findall('name="slot" value="([^"]*)"', response.text)]


def reserve(client, request, hours=4, after=0, **fields):
    ask = Booking(parse_request(request), NOW + after * HOUR if after else None, hours * HOUR, **fields)
    return reserving.reserve(ask, actor=client.actor, now=timezone.now())


def names(reservation):
    return sorted(allocation.device.name for allocation in reservation.allocations.all())
