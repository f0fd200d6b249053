"""Hours booked against hours used."""

from django.http import HttpResponse

from reservations.api import inputs, shapes
from reservations.api.framework import paging
from reservations.api.framework.endpoints import Call, endpoint
from reservations.services.usage import totals


@endpoint(inputs.UsageQuery)
def show_usage(call: Call) -> shapes.Usage:
    """Report device-hours booked and used, waiting times, and the busy hours of the week."""
    report, by = _report(call), call.data.get("by", "user")
    waits = report.waits
    return {
        "by": by,
        "from": call.clock.iso(report.start),
        "to": call.clock.iso(report.end),
        "from_text": call.text(report.start),
        "to_text": call.text(report.end),
        "rows": [_row(row) for row in report.rows[by]],
        "total": _row(report.total),
        "waits": {
            "count": waits.count,
            "median_seconds": waits.median_seconds,
            "p95_seconds": waits.p95_seconds,
            "longest_seconds": waits.longest_seconds,
        },
        "heat": report.heat,
    }


@endpoint(inputs.UsageQuery)
def usage_csv(call: Call) -> HttpResponse:
    """Report the same rows as CSV."""
    text = totals.as_csv(_report(call), call.data.get("by", "user"))
    headers = {"Content-Disposition": 'attachment; filename="labctl-usage.csv"'}
    return HttpResponse(text, content_type="text/csv; charset=utf-8", headers=headers)


def _report(call: Call) -> totals.Usage:
    return totals.report(*paging.typed_span(call), zone=call.clock.zone, now=call.now)


def _row(row: totals.Row) -> shapes.UsageRow:
    return {
        "name": row.name,
        "reservations": row.reservations,
        "hours_booked": row.hours_booked,
        "hours_used": row.hours_used,
        "hours_unknown": row.hours_unknown,
    }
