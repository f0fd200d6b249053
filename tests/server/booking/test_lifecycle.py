import pytest

from labcore.refusals import Busy
from reservations.models import AuditRecord
from reservations.services.booking import changes
from reservations.services.notify import notices
from tests.server.booking.helpers import (
    HOUR,
    at,
    book,
    names,
    set_device,
    set_online,
    set_policy,
    span,
    state,
    sweep,
    told,
    work_on,
)


def test_a_reservation_starts_and_expires_once_however_often_the_sweep_runs(atlas, ana):
    coming = book(ana, start=1, hours=1)
    states = [(sweep(hours), state(coming))[1] for hours in (0.5, 1, 1, 2.5, 2.5)]
    assert states == ["scheduled", "active", "active", "expired", "expired"]
    assert (span(coming), coming.history.count()) == ((1, 2), 3)


def test_one_late_sweep_catches_up_with_everything(atlas, ana, ben):
    made = [book(ana, "gpu:4"), book(ana, "gpu:4", start=4), book(ben, wait=True), book(ben, start=19)]
    sweep(20)
    assert [state(one) for one in made] == ["expired", "expired", "expired", "active"]


def test_silence_frees_nothing(atlas, ana):
    running = book(ana)
    set_online(atlas, False)
    sweep(3)
    assert state(changes.extend(running, by=HOUR, actor=ana, now=at(3))) == "active"


def test_the_holder_is_warned_once_of_each_end(atlas, ana):
    running = book(ana)
    sweep(3.7), sweep(3.75), sweep(3.9)
    assert told(ana) == [
        f"Reservation {running.pk} ends at 13:00 UTC, in 15 min. Work on atlas/gpu0 will then be ended. "
        f"To keep going: labctl extend {running.pk} --hours 1"
    ]
    changes.extend(running, by=HOUR, actor=ana, now=at(3.9))
    sweep(4), sweep(4.8)
    assert len(told(ana)) == 2


@pytest.mark.parametrize("renew", [False, True])
def test_back_to_back_reservations_give_no_warning_between_them(atlas, ana, renew):
    first, second = book(ana, "gpu:2", start=1, hours=2, renew=renew), book(ana, "gpu:2", start=3, hours=2)
    work_on(first)
    sweep(1), sweep(2.9), sweep(3)
    assert (state(first), state(second), told(ana)) == ("expired", "active", [])


@pytest.mark.parametrize("extended", [False, True])
def test_a_warning_goes_to_terminals_and_is_withdrawn_once_it_is_out_of_date(atlas, ana, extended):
    held = book(ana, hours=2)
    sweep(1.9)
    assert [notice.urgent for notice in notices.unshown(at(1.9))] == [True]
    changes.extend(held, by=HOUR, actor=ana, now=at(1.95)) if extended else sweep(2)
    assert notices.take(ana.user, at(2)) == []


@pytest.mark.parametrize(
    ("mode", "fate"), [("enforce", "will then be ended"), ("watch", "must then make way")]
)
def test_a_warning_promises_only_what_the_host_will_do(atlas, ana, mode, fate):
    atlas.mode = mode
    atlas.save()
    book(ana, hours=2)
    sweep(1.9)
    assert fate in told(ana)[0]


def test_a_continuation_of_some_devices_still_warns(atlas, ana):
    book(ana, "gpu:2", hours=2), book(ana, "gpu:1", start=2)
    sweep(1.9)
    assert len(told(ana)) == 1


@pytest.fixture
def renewing(atlas, ana):
    running = book(ana, "gpu:4", renew=True)
    work_on(running)
    return running


def test_renewal_keeps_the_end_ahead_while_there_is_work(renewing, ana):
    sweep(0.1)
    assert span(renewing) == (0, 4)
    sweep(3)
    assert (span(renewing), told(ana)) == ((0, 7), [])
    work_on(renewing, False)
    set_device("atlas/gpu0", processes=[{"pid": 1, "resident": True}])
    sweep(5), sweep(7)
    assert (state(renewing), span(renewing)) == ("expired", (0, 7))


def test_renewal_stops_at_the_longest_duration_with_the_usual_warning(renewing, ana):
    set_policy(max_duration="6h")
    sweep(3), sweep(5.9)
    assert span(renewing) == (0, 6) and "ends at 15:00 UTC" in told(ana)[0]
    sweep(6)
    assert state(renewing) == "expired"


def test_the_holder_is_warned_as_soon_as_someone_books_behind(renewing, ana, ben):
    behind = book(ben, start=6)
    assert "can be renewed only until 15:00 UTC" in told(ana)[0]
    sweep(3), sweep(4)
    assert (span(renewing), len(told(ana))) == ((0, 6), 1)
    changes.release(behind, actor=ben, now=at(4))
    sweep(5)
    assert span(renewing) == (0, 9)
    book(ben, start=12, now=5)
    assert "only until 21:00 UTC" in told(ana)[1]


def test_someone_already_behind_is_mentioned_when_booking(atlas, ana, ben):
    book(ben, "gpu:4", start=6)
    assert "renewed only until 15:00 UTC" in book(ana, renew=True).remarks[0]
    assert told(ana) == []


def test_a_booking_that_can_use_other_devices_does_not_stop_renewal(atlas, ana, ben):
    running = book(ana, "gpu:2", renew=True)
    work_on(running)
    assert names(book(ben, "gpu:2", start=4)) == ["atlas/gpu2", "atlas/gpu3"]
    sweep(3)
    assert (span(running), told(ana)) == ((0, 7), [])


def test_a_sweep_does_not_end_its_own_jobs(renewing, ana):
    waits = [book(ana, "gpu:4", wait=True) for _ in range(3)]
    sweep(3), sweep(6)
    assert [span(one) for one in (renewing, *waits)] == [(0, 10), (10, 14), (14, 18), None]
    assert told(ana) == []


def test_own_waits_do_not_block_renewal_through_a_limit_either(atlas, ana):
    set_policy(max_devices=1)
    running, wait = book(ana, renew=True), book(ana, "atlas/gpu3", wait=True)
    work_on(running)
    sweep(3)
    assert (span(running), span(wait)) == ((0, 7), (7, 11))


def test_a_late_sweep_renews_instead_of_expiring(renewing):
    sweep(30)
    assert (state(renewing), span(renewing)) == ("active", (0, 34))


def test_nobody_books_over_a_job_that_a_late_sweep_has_yet_to_renew(renewing, ben):
    with pytest.raises(Busy, match="ana's until 18:00 UTC"):
        book(ben, now=5)


def test_after_an_outage_it_is_held_until_its_host_says_whether_it_is_in_use(renewing, ana):
    work_on(renewing, False)
    sweep(30, reporting=False)
    assert (state(renewing), told(ana)) == ("active", [])
    work_on(renewing)
    sweep(30.25)
    assert span(renewing) == (0, 34.25)


def test_a_late_sweep_does_not_renew_over_somebody_elses_turn(renewing, ben):
    turn = book(ben, "gpu:4", start=4)
    sweep(5)
    assert (state(renewing), state(turn)) == ("expired", "active")


@pytest.mark.parametrize("host_started_it", [False, True])
def test_a_late_sweep_puts_an_own_wait_back_unless_the_host_has_started_it(renewing, ana, host_started_it):
    wait = book(ana, "gpu:4", wait=True)
    set_device("atlas/gpu0", granted=str((wait if host_started_it else renewing).uuid))
    sweep(5)
    expected = ("expired", (4, 8)) if host_started_it else ("active", (9, 13))
    assert (state(renewing), span(wait)) == expected


def test_a_wait_that_ran_through_an_outage_is_renewed_too(atlas, ana, ben):
    book(ana, "gpu:4")
    wait = book(ben, wait=True, renew=True)
    work_on(wait)
    sweep(30)
    assert (state(wait), span(wait)) == ("active", (4, 34))


def test_auto_renew_is_the_default_for_all_unless_they_decline(atlas, ana):
    set_policy(auto_renew="on")
    assert book(ana).renew and not book(ana, renew=False).renew


def test_a_sweep_with_nothing_to_do_writes_nothing(renewing, atlas, ben):
    book(ben, wait=True)
    sweep(1)
    atlas.refresh_from_db()
    before = atlas.revision, AuditRecord.objects.count()
    sweep(1.01)
    atlas.refresh_from_db()
    assert (atlas.revision, AuditRecord.objects.count()) == before
