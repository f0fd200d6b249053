"""The usage page, and its tables as CSV."""

import math
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from labcore.refusals import Invalid
from labcore.time_words import duration_text
from labcore.words import listing
from reservations.models import Host
from reservations.scheduling.parsing.times import WEEKDAYS
from reservations.services.usage import totals
from reservations.web.parts.access import signed_in
from reservations.web.parts.clock import clock_of

PERIODS = {"7": "7 days", "30": "30 days", "90": "90 days", "365": "A year"}
GROUPS = {"user": "person", "project": "project", "host": "host"}
HEAT_LEVELS = 5


@require_safe
@signed_in
def page(request: HttpRequest) -> HttpResponse:
    clock, days = clock_of(request), request.GET.get("days", "30")
    if days not in PERIODS:
        raise Invalid(f"The page covers the last {listing(PERIODS, 'or')} days. The API takes any window.")
    report = totals.report(clock.now - timedelta(days=int(days)), None, zone=clock.zone, now=clock.now)
    if by := request.GET.get("csv"):
        response = HttpResponse(totals.as_csv(report, by), content_type="text/csv; charset=utf-8")
        response["Content-Disposition"] = f'attachment; filename="labctl-usage-by-{by}.csv"'
        return response

    total, waits = report.total, report.waits
    measured = total.hours_booked - total.hours_unknown
    fullest_day = max(hours for _, hours in report.days) or 1
    fullest_hour = max(map(max, report.heat))
    context = {
        "clock": clock,
        "periods": PERIODS,
        "days": days,
        "report": report,
        "used_percent": min(100, 100 * total.hours_used / measured) if measured > 0 else None,
        "waits": [
            duration_text(timedelta(seconds=seconds or 0))
            for seconds in (waits.median_seconds, waits.p95_seconds, waits.longest_seconds)
        ],
        "columns": [(day, hours, round(100 * hours / fullest_day, 1)) for day, hours in report.days],
        "fullest_day": fullest_day,
        "tables": [_table(report, by) for by in GROUPS],
        "fullest_hour": fullest_hour,
        "heat": [
            (
                name[:3].title(),
                [(mean, math.ceil(mean / (fullest_hour or 1) * HEAT_LEVELS)) for mean in hours],
            )
            for name, hours in zip(WEEKDAYS, report.heat, strict=True)
        ],
        "simulated": set(Host.objects.filter(simulated=True).values_list("name", flat=True)),
    }
    return render(request, "pages/usage.html", context)


def _table(report: totals.Usage, by: str) -> dict[str, Any]:
    rows = report.rows[by]
    scale = 100 / (max((row.hours_booked for row in rows), default=0) or 1)
    bars = [(row, round(row.hours_booked * scale, 1), round(row.hours_used * scale, 1)) for row in rows]
    return {"by": by, "noun": GROUPS[by], "rows": bars}
