"""What the passing of time does to reservations. Every step can run twice, and late."""

from datetime import datetime

from django.db.models import F

from labcore.words import duration_text
from reservations.models import Allocation, Reservation
from reservations.services.core import audit
from reservations.services.core.actors import SYSTEM
from reservations.services.placement import continuation, endings, messages, queue, renewal, rerouting
from reservations.services.placement.planner import Planner, planning

State = Reservation.State


def advance(now: datetime) -> None:
    with planning(now) as planner:
        running = queue.open_reservations().filter(start__lte=now)
        renewing = running.filter(state__in=[State.SCHEDULED, State.ACTIVE], renew=True, end__gt=now)
        _renew_or_expire(planner, [*_overdue(planner), *renewal.due(planner, renewing)])
        rerouting.avoid_failures(planner)
        for reservation in running.filter(state__in=[State.WAITING, State.SCHEDULED]):
            _start(planner, reservation)
        queue.serve(planner, survey=True)
        renewal.warn_those_blocked(planner)
        _warn_of_ends(planner)


def catch_up(planner: Planner, sparing: Reservation | None = None) -> None:
    """Deal with ends that the sweep has not reached, so that nobody books over one that would renew."""
    if overdue := [reservation for reservation in _overdue(planner) if reservation != sparing]:
        _renew_or_expire(planner, overdue)
        queue.serve(planner)


def hand_on(planner: Planner) -> None:
    """Offer the room that this turn has made to the queue."""
    _renew_or_expire(planner, _overdue(planner))
    queue.serve(planner)


def _overdue(planner: Planner) -> list[Reservation]:
    late = Allocation.objects.filter(live=True, end__lte=planner.now)
    ids = set(late.values_list("reservation", flat=True))
    return list(queue.open_reservations().filter(pk__in=ids)) if ids else []


def _renew_or_expire(planner: Planner, running: list[Reservation]) -> None:
    # A renewal may put its user's waits back in the queue, so those are judged after it, as they are then.
    begun = [reservation for reservation in running if reservation.state != State.WAITING]
    _settle(planner, begun)
    if len(begun) < len(running):
        waits = queue.open_reservations().filter(state=State.WAITING, end__lte=planner.now)
        _settle(planner, list(waits))


def _settle(planner: Planner, running: list[Reservation]) -> None:
    planner.learn(running)
    renewal.renew(planner, [one for one in running if one.renew])
    for reservation in running:
        if messages.window_of(reservation).end <= planner.now:
            endings.close(planner, reservation, Reservation.EndReason.EXPIRED, "", SYSTEM)


def _start(planner: Planner, reservation: Reservation) -> None:
    waited = reservation.state == State.WAITING
    reservation.state = State.ACTIVE
    reservation.save(update_fields=["state"])
    audit.record("reservation.started", SYSTEM, reservation, now=planner.now)
    if waited:
        queue.tell_started(planner, reservation)


def _warn_of_ends(planner: Planner) -> None:
    now, lead = planner.now, planner.policy.warn_before
    if lead is None:
        return
    ending = queue.open_reservations().filter(state=State.ACTIVE, end__gt=now, end__lte=now + lead)
    for reservation in ending.exclude(warned_end=F("end")):
        window = messages.window_of(reservation)
        # Someone who has just booked ten minutes needs no reminder yet.
        if window.end - now > window.length / 2 or continuation.is_continued(reservation, window.end):
            continue
        if reservation.renew and renewal.goes_on(planner, reservation):
            continue
        reservation.warned_end = window.end
        reservation.save(update_fields=["warned_end"])
        watched = not reservation.allocations.exclude(device__host__mode="watch").exists()
        fate = "must then make way" if watched else "will then be ended"
        text = (
            f"{reservation} ends at {messages.at(planner, reservation, window.end)}, in "
            f"{duration_text(window.end - now)}. Work on {messages.devices(planner, reservation)} {fate}. "
            f"To keep going: labctl extend {reservation.pk} --hours 1"
        )
        messages.tell(planner, reservation, "ending", text, urgent=True)
