import pytest

from labcore.refusals import Busy, Forbidden, Invalid
from labcore.requests import parse_request
from reservations.services.booking import changes
from reservations.services.core.actors import SYSTEM, Actor
from tests.server.booking.helpers import (
    HOUR,
    at,
    book,
    names,
    set_online,
    set_policy,
    span,
    state,
    sweep,
    told,
)


def test_an_extension_keeps_its_devices_and_moves_the_next_reservation_aside(atlas, ana, ben):
    running, following = book(ana, "gpu:2"), book(ben, "gpu:2", start=4)
    changes.extend(running, by=2 * HOUR, actor=ana, now=at(1))
    assert (span(running), names(running)) == ((0, 6), ["atlas/gpu0", "atlas/gpu1"])
    assert (span(following), names(following)) == ((4, 8), ["atlas/gpu2", "atlas/gpu3"])


def test_a_refused_extension_says_how_far_it_can_go(atlas, ana, ben):
    running = book(ana, "gpu:2")
    book(ben, "gpu:4", start=5)
    with pytest.raises(Busy) as refusal:
        changes.extend(running, until=at(8), actor=ana, now=at(1))
    assert refusal.value.message == (
        f"Reservation {running.pk} cannot last until 17:00 UTC. atlas (gpu0, gpu1) are ben's from 14:00 UTC "
        "until 18:00 UTC. It can be extended until 14:00 UTC."
    )
    assert (refusal.value.details["latest_end"], span(running)) == (at(5).isoformat(), (0, 4))


def test_an_extension_must_be_later_and_within_policy(atlas, ana):
    set_policy(max_duration="6h")
    running = book(ana)
    with pytest.raises(Invalid, match="already lasts until 13:00 UTC"):
        changes.extend(running, until=at(3), actor=ana, now=at(1))
    with pytest.raises(Forbidden, match=r"would last 7 h. 6 h would fit, until 15:00 UTC"):
        changes.extend(running, by=3 * HOUR, actor=ana, now=at(3))


def test_an_extension_just_ahead_of_a_late_sweep_still_counts(atlas, ana):
    running = book(ana)
    assert span(changes.extend(running, by=HOUR, actor=ana, now=at(4.001))) == (0, 5)


def test_a_wait_with_no_slot_can_be_made_longer(atlas, ana):
    set_online(atlas, False)
    wait = changes.extend(book(ana, wait=True), by=HOUR, actor=ana, now=at(0))
    set_online(atlas, True)
    sweep(1)
    assert span(wait) == (1, 6)


def test_only_the_owner_or_an_admin_changes_a_reservation(atlas, ana, ben, root):
    running = book(ana)
    for stranger in (ben, Actor(root.user, vouched_by=atlas)):
        for change in (changes.release, changes.move, changes.extend):
            with pytest.raises(Forbidden, match="is ana's"):
                change(running, actor=stranger, now=at(1))
    changes.release(running, actor=root, now=at(1))
    assert told(ana) == [f"Reservation {running.pk} was released by root."]


def test_a_hosts_word_ends_running_work_on_that_host_only(atlas, borg, ana):
    running, coming = book(ana, host="atlas"), book(ana, host="atlas", start=6)
    elsewhere = Actor(ana.user, vouched_by=borg)
    with pytest.raises(Forbidden, match="Do this on atlas"):
        changes.release(running, actor=elsewhere, now=at(1))
    with pytest.raises(Forbidden, match="Do this on atlas"):
        changes.move(running, end=at(2), actor=elsewhere, now=at(1))
    changes.extend(running, by=HOUR, actor=elsewhere, now=at(1))
    assert state(changes.release(coming, actor=elsewhere, now=at(1))) == "cancelled"
    assert state(changes.release(running, actor=Actor(ana.user, vouched_by=atlas), now=at(1))) == "released"


def test_an_end_is_final_and_its_host_must_confirm_it(atlas, ana):
    running = changes.release(book(ana), actor=ana, now=at(1))
    changes.release(running, actor=ana, now=at(2))
    changes.end(running, "crashed", actor=SYSTEM, now=at(2))
    assert (state(running), span(running)) == ("released", (0, 1))
    assert list(running.allocations.values_list("live", "settled", "end")) == [(False, False, at(1))]
    with pytest.raises(Busy, match="was released"):
        changes.extend(running, by=HOUR, actor=ana, now=at(2))


@pytest.mark.parametrize("online", [True, False])
def test_a_cancellation_waits_for_a_host_that_could_still_start_it(atlas, ana, online):
    coming = book(ana, start=5)
    set_online(atlas, online)
    changes.release(coming, actor=ana, now=at(1))
    assert coming.allocations.get().settled == online


def test_a_move_changes_time_and_devices_and_may_overlap_its_old_place(atlas, ana):
    coming = book(ana, "gpu:4", start=5)
    assert span(changes.move(coming, start=at(6), actor=ana, now=at(0))) == (6, 10)
    moved = changes.move(coming, request=parse_request("atlas/gpu3"), end=at(7), actor=ana, now=at(0))
    assert (span(moved), names(moved), moved.tied) == ((6, 7), ["atlas/gpu3"], True)
    assert state(changes.move(coming, start=at(0), actor=ana, now=at(0))) == "active"


def test_a_refused_move_changes_nothing(atlas, ana, ben):
    book(ben, "gpu:4", hours=3)
    coming = book(ana, start=5)
    with pytest.raises(Busy, match="It would fit from 12:00 UTC"):
        changes.move(coming, start=at(2), actor=ana, now=at(0))
    assert span(coming) == (5, 9)


def test_a_running_reservation_can_only_change_its_end(atlas, ana, ben):
    running, wait = book(ana, "gpu:4", renew=True), book(ben, wait=True)
    with pytest.raises(Busy, match="only its end can change"):
        changes.move(running, start=at(2), actor=ana, now=at(1))
    with pytest.raises(Invalid, match="release it"):
        changes.move(running, end=at(0.5), actor=ana, now=at(1))
    assert not changes.move(running, start=at(0), end=at(2), actor=ana, now=at(1)).renew
    assert span(wait) == (2, 6)
