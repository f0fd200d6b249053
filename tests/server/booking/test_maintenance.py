import pytest

from labcore.refusals import Busy, Forbidden, Invalid, NotFound
from reservations.models import Maintenance
from reservations.services.booking import changes
from reservations.services.fleet import maintenance
from tests.server.booking.helpers import HOUR, at, book, names, span, state, sweep, told


def close(actor, target, start, end, **options):
    return maintenance.schedule(target, at(start), at(end), "new fans", actor=actor, now=at(0), **options)


def test_a_window_takes_no_booking_or_extension_until_it_is_cancelled(atlas, ana, ben, root):
    running = book(ana, hours=2)
    window = close(root, "atlas", 2, 6).maintenance
    with pytest.raises(Busy) as refusal:
        book(ben)
    assert (
        "All of atlas is under maintenance from 11:00 UTC until 15:00 UTC (new fans)."
        in refusal.value.message
    )
    with pytest.raises(Busy, match="maintenance"):
        changes.extend(running, by=HOUR, actor=ana, now=at(0))
    wait = book(ben, wait=True)
    assert span(wait) == (6, 10)
    maintenance.cancel(window, actor=root, now=at(1))
    sweep(1)
    assert span(wait) == (1, 5)


@pytest.mark.parametrize("dry_run", [True, False])
def test_what_can_move_moves_and_the_rest_are_told(atlas, ana, ben, cy, root, dry_run):
    running, movable, named = book(ana, hours=3), book(ben, start=3, hours=1), book(cy, "atlas/gpu0", start=4)
    impact = close(root, "atlas/gpu0", 2, 6, dry_run=dry_run)
    assert (impact.moved, impact.stuck) == ([movable], [running, named])
    assert names(movable) == ["atlas/gpu0" if dry_run else "atlas/gpu1"]
    assert (state(running), state(named)) == ("active", "scheduled")
    assert len(told(ana)) == len(told(cy)) == Maintenance.objects.count() == (not dry_run)


def test_a_closed_host_sends_bookings_elsewhere_and_its_own_waits_later(atlas, borg, ana, ben, root):
    book(ana, "gpu:4", hours=2, host="atlas")
    coming = book(ana, start=3, near_host=atlas)
    run = book(ben, origin="run", near_host=atlas, wait=True)
    close(root, "atlas", 2, 6)
    assert (names(coming), span(coming), span(run)) == (["borg/gpu0"], (3, 7), (6, 10))
    assert "has moved" in told(ana)[0] and "has moved" in told(ben)[0]


def test_bad_windows_are_refused(atlas, ana, root):
    with pytest.raises(Forbidden):
        close(ana, "atlas", 1, 2)
    for target in ("nowhere", "atlas/gpu9"):
        with pytest.raises(NotFound):
            close(root, target, 1, 2)
    for target, start, end in [("atlas/gpu0,gpu1", 1, 2), ("atlas/", 1, 2), ("atlas", 2, 1)]:
        with pytest.raises(Invalid):
            close(root, target, start, end)
    assert not Maintenance.objects.exists()
