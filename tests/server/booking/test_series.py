from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from labcore.refusals import Busy, Forbidden, Invalid
from labcore.requests import parse_request
from reservations.models import Reservation
from reservations.services.booking import changes, series
from reservations.services.booking.drafts import Booking
from tests.server.booking.helpers import HOUR, ask, at, book, state

LONDON = ZoneInfo("Europe/London")
OCTOBER = datetime(2027, 10, 1, tzinfo=UTC)


def in_london(actor, first, **options):
    wanted = Booking(parse_request("gpu:2"), first, 2 * HOUR, zone=LONDON)
    return series.book(wanted, actor=actor, now=OCTOBER, **options).occurrences


def daily(actor, key="", **options):
    options = {"every": "day", "count": 4, **options}
    return series.book(ask("gpu:4", 1, 2, idempotency_key=key), actor=actor, now=at(0), **options)


def test_four_tuesdays_stay_at_seven_over_the_clock_change(atlas, ana):
    in_london(ana, datetime(2027, 10, 19, 19, tzinfo=LONDON), count=4)
    booked = Reservation.objects.order_by("start")
    assert [f"{one.start.astimezone(LONDON):%a %d %H:%M %Z}" for one in booked] == [
        "Tue 19 19:00 BST",
        "Tue 26 19:00 BST",
        "Tue 02 19:00 GMT",
        "Tue 09 19:00 GMT",
    ]
    assert {one.end - one.start for one in booked} == {2 * HOUR}


def test_a_time_that_the_clock_change_repeats_is_a_clash(atlas, ana):
    found = in_london(ana, datetime(2027, 10, 24, 1, 30, tzinfo=LONDON), count=3, dry_run=True)
    assert ["happens twice" in one.clash for one in found] == [False, True, False]


def test_clashes_are_listed_before_anything_is_booked(atlas, ana, ben):
    book(ben, start=24)
    preview = daily(ana, dry_run=True)
    assert ["ben's" in one.clash for one in preview.occurrences] == [False, True, False, False]
    with pytest.raises(Busy, match="Nothing was booked: 1 of 4") as refusal:
        daily(ana)
    assert [clash["start"] for clash in refusal.value.details["clashes"]] == [at(25).isoformat()]
    assert Reservation.objects.count() == 1
    assert daily(ana, skip_clashes=True).series.reservations.count() == 3


def test_one_occurrence_or_the_rest_can_be_cancelled(atlas, ana, ben):
    outcome = daily(ana, count=5)
    booked = [one.reservation for one in outcome.occurrences]
    changes.release(booked[1], actor=ana, now=at(0))
    with pytest.raises(Forbidden):
        series.cancel(outcome.series, actor=ben, now=at(0))
    series.cancel(outcome.series, booked[3], actor=ana, now=at(0))
    assert [state(one) for one in booked] == ["scheduled", "cancelled", "scheduled", "cancelled", "cancelled"]
    assert series.cancel(outcome.series, actor=ana, now=at(2)) == [booked[2]]


@pytest.mark.parametrize(("every", "days"), [("weekday", [1, 2, 3, 4, 5, 8, 9]), ("2 days", [1, 3, 5, 7, 9])])
def test_it_repeats_until_a_date(atlas, ana, every, days):
    outcome = daily(ana, every=every, count=None, until=at(8 * 24 + 1))
    assert [one.start.day for one in outcome.occurrences] == days


def test_a_retry_books_the_series_once(atlas, ana):
    assert daily(ana, "k").series == daily(ana, "k").series
    assert Reservation.objects.count() == 4


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"count": 201}, {"count": None}, {"until": at(99)}, {"every": "blue moon"}]
)
def test_a_bad_rule_is_refused(atlas, ana, options):
    with pytest.raises(Invalid):
        daily(ana, **options)
