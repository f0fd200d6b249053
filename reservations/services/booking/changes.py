"""Changes to a reservation: extending, moving and ending it."""

from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from labcore.refusals import Busy, Forbidden, Invalid
from labcore.requests import Request, parse_request
from labcore.words import iso_text, listing, time_text
from reservations.models import Reservation
from reservations.scheduling.placement import obstacles, packing
from reservations.scheduling.placement.board import Need
from reservations.scheduling.placement.packing import Fit
from reservations.scheduling.placement.search import Placement
from reservations.scheduling.windows import Window
from reservations.services.booking import drafts, reserving
from reservations.services.core.actors import Actor, zone_of
from reservations.services.notify import notices
from reservations.services.placement import (
    allowances,
    continuation,
    deadlines,
    endings,
    messages,
    queue,
    renewal,
)
from reservations.services.placement.planner import Planner, planning
from reservations.services.placement.slots import Finder

State = Reservation.State
Reason = Reservation.EndReason


def require_owner(actor: Actor, reservation: Reservation) -> None:
    if not actor.is_admin and actor.user != reservation.user:
        raise Forbidden(
            f"{reservation} is {reservation.user}'s. Only they or an admin can change it.", code="not_yours"
        )


def extend(
    reservation: Reservation,
    *,
    until: datetime | None = None,
    by: timedelta | None = None,
    zone: ZoneInfo | None = None,
    actor: Actor,
    now: datetime,
) -> Reservation:
    zone = zone or zone_of(actor.user)
    with planning(now) as planner:
        reservation = _for_change(planner, reservation, actor)
        if (until is None) == (by is None):
            raise Invalid("Give either the new end or how much longer.", code="bad_duration")
        if reservation.end is None:
            _lengthen_wait(planner, reservation, by, actor, zone)
        else:
            end = until or reservation.end + (by or timedelta())
            if end <= reservation.end:
                has = time_text(reservation.end, zone, now)
                raise Invalid(f"{reservation} already lasts until {has}. Give a later end.", code="bad_time")
            _stretch(planner, reservation, end, actor, zone)
        _changed(planner, reservation, "extended", actor, zone)
    return reservation


def move(
    reservation: Reservation,
    *,
    start: datetime | None = None,
    end: datetime | None = None,
    request: Request | None = None,
    zone: ZoneInfo | None = None,
    actor: Actor,
    now: datetime,
) -> Reservation:
    """Change its time or devices. A new start alone keeps the length. Once begun, only the end can change."""
    zone = zone or zone_of(actor.user)
    with planning(now) as planner:
        reservation = _for_change(planner, reservation, actor)
        names = {
            name for board, part in planner.parts_of(reservation) for name in board.names(part.device_ids)
        }
        if request and (str(request) == reservation.request or (names and set(request.names) == names)):
            request = None
        if start == reservation.start:
            start = None
        if start or request:
            _replace(planner, reservation, start, end, request, actor, zone)
        elif end is None or end == reservation.end:
            return reservation
        elif reservation.end is None:
            raise Busy(f"{reservation} has no slot yet. Give a start as well.", code="no_slot")
        elif end > reservation.end:
            _stretch(planner, reservation, end, actor, zone)
        else:
            _shorten(planner, reservation, end, actor, zone)
        _changed(planner, reservation, "moved", actor, zone)
        deadlines.hand_on(planner)
    return reservation


def release(reservation: Reservation, *, actor: Actor, now: datetime) -> Reservation:
    """End it, or cancel it if it has not started. Asking again is harmless."""
    with planning(now) as planner:
        reservation = queue.open_reservations().get(pk=reservation.pk)
        require_owner(actor, reservation)
        if reservation.state != State.ENDED:
            _require_host(planner, reservation, actor)
            endings.close(planner, reservation, Reason.RELEASED, "", actor)
            if actor.user != reservation.user:
                text = f"{reservation} was {reservation.end_reason} by {actor}."
                messages.tell(planner, reservation, "ended", text, urgent=True)
            deadlines.hand_on(planner)
    return reservation


def release_waiting(*, actor: Actor, now: datetime) -> list[Reservation]:
    """Cancel all of the caller's waits that have not started."""
    with planning(now):
        waits = Reservation.objects.filter(user=actor.user, state=State.WAITING).exclude(start__lte=now)
        return end_many(waits, Reason.CANCELLED, actor=actor, now=now)


def end(
    reservation: Reservation, reason: str, detail: str = "", *, actor: Actor, now: datetime
) -> Reservation:
    """End it if need be, and start whoever waits. The caller checks the right, and tells the holder."""
    return end_many([reservation], reason, detail, actor=actor, now=now)[0]


def end_many(
    reservations: Iterable[Reservation], reason: str, detail: str = "", *, actor: Actor, now: datetime
) -> list[Reservation]:
    """End all before serving the queue, which might otherwise start one of them."""
    with planning(now) as planner:
        found = list(Reservation.objects.filter(pk__in=[one.pk for one in reservations]).order_by("pk"))
        if unended := [reservation for reservation in found if reservation.state != State.ENDED]:
            planner.learn(unended)
            for reservation in unended:
                endings.close(planner, reservation, reason, detail, actor)
            deadlines.hand_on(planner)
    return found


def _for_change(planner: Planner, reservation: Reservation, actor: Actor) -> Reservation:
    require_owner(actor, reservation)
    deadlines.catch_up(planner, sparing=reservation)
    reservation = queue.open_reservations().get(pk=reservation.pk)
    if reservation.state == State.ENDED:
        raise Busy(f"{reservation} has ended ({reservation.end_reason}). Book a new one.", code="ended")
    reservation.remarks = []  # They were about its booking, or an earlier change.
    return reservation


def _has_begun(planner: Planner, reservation: Reservation) -> bool:
    return reservation.state == State.ACTIVE or bool(reservation.start and reservation.start <= planner.now)


def _require_host(planner: Planner, reservation: Reservation, actor: Actor) -> None:
    """Root on one host can pass for anyone, and must not be able to end their work on another."""
    host = actor.vouched_by
    if host and _has_begun(planner, reservation) and host.pk not in planner.hosts_of(reservation):
        there = listing((board.name for board, _ in planner.parts_of(reservation)), "or")
        raise Forbidden(
            f"{reservation} is running on {there}, and {host}'s word cannot end work there. "
            f"Do this on {there}, or sign in with a password or an API token.",
            code="wrong_host",
        )


def _changed(planner: Planner, reservation: Reservation, action: str, actor: Actor, zone: tzinfo) -> None:
    continuation.join_next(planner, reservation, zone)
    notices.withdraw_warnings(reservation, planner.now)
    messages.record(planner, reservation, action, actor)
    if reservation.start and actor.user != reservation.user:
        text = f"{reservation} was {action} by {actor}. It has {messages.place(planner, reservation)}."
        messages.tell(planner, reservation, "changed", text)
    renewal.warn_those_blocked(planner)


def _lengthen_wait(
    planner: Planner, wait: Reservation, by: timedelta | None, actor: Actor, zone: ZoneInfo
) -> None:
    if by is None:
        raise Busy(f"{wait} has no start yet. Say how much longer it should be.", code="no_slot")
    wait.duration += by
    window = drafts.checked_window(None, wait.duration, None, zone, planner.now)
    breach = allowances.allowance(planner, wait).alone().breach(window, planner.demand(wait).least, zone)
    if breach and not actor.is_admin:
        raise breach
    wait.save(update_fields=["duration"])


def _stretch(planner: Planner, reservation: Reservation, end: datetime, actor: Actor, zone: ZoneInfo) -> None:
    old = messages.window_of(reservation)
    drafts.checked_window(None, None, end, zone, planner.now)
    if not actor.is_admin:
        count = len(planner.device_ids_of(reservation))
        if breach := allowances.allowance(planner, reservation).breach(
            Window(old.start, end), count, zone, old.end
        ):
            raise breach
    placement = renewal.stretched(planner, reservation, end)
    if not placement:
        raise _cannot_stretch(planner, reservation, end, zone)
    reservation.duration = end - old.start
    planner.put(reservation, placement, "duration")


def _cannot_stretch(planner: Planner, reservation: Reservation, end: datetime, zone: tzinfo) -> Busy:
    now, old_end = planner.now, messages.window_of(reservation).end
    parts = planner.parts_of(reservation)
    sentences = [f"{reservation} cannot last until {time_text(end, zone, now)}."]
    for board, part in parts:
        devices = [device for device in board.devices if device.id in part.device_ids]
        # Wanting no device keeps the free ones out of the answer: they are the holder's own.
        need = Need(board.id, 0, devices[0].kind, labels=frozenset(device.label for device in devices))
        sentences += obstacles.explain(board, need, Window(old_end, end), zone, reservation.user_id)
    latest = min(packing.reach(board, part, end) for board, part in parts)
    if latest > max(old_end, now):
        sentences.append(f"It can be extended until {time_text(latest, zone, now)}.")
    else:
        sentences.append("Book other devices or a later time instead.")
    return Busy(
        " ".join(sentences),
        next_start=None,
        latest_end=iso_text(latest, zone) if latest > max(old_end, now) else None,
        slots=[],
    )


def _shorten(planner: Planner, reservation: Reservation, end: datetime, actor: Actor, zone: ZoneInfo) -> None:
    _require_host(planner, reservation, actor)
    start = messages.window_of(reservation).start
    if end <= max(start, planner.now):
        floor = time_text(max(start, planner.now), zone, planner.now)
        raise Invalid(f"The end must be later than {floor}. To give it up, release it.", code="bad_time")
    fits = tuple(Fit(board.id, part.device_ids) for board, part in planner.parts_of(reservation))
    reservation.duration, reservation.renew = end - start, False  # Renewal would undo the change.
    planner.put(reservation, Placement(Window(start, end), fits), "duration", "renew")


def _replace(
    planner: Planner,
    reservation: Reservation,
    start: datetime | None,
    end: datetime | None,
    request: Request | None,
    actor: Actor,
    zone: ZoneInfo,
) -> None:
    if _has_begun(planner, reservation):
        raise Busy(f"{reservation} has started, so only its end can change.", code="started")
    if reservation.origin != "reserve":
        raise Busy(
            f"{reservation} belongs to a labctl {reservation.origin}. Start that again instead.",
            code="session",
        )
    hosts, devices = planner.hosts_of(reservation), planner.device_ids_of(reservation)
    if offline := [board.name for board, _ in planner.parts_of(reservation) if not board.online]:
        raise Busy(
            f"{listing(offline)} is offline and cannot hear of a move. Cancel {reservation} and book anew.",
            code="offline",
        )
    window = drafts.checked_window(start or reservation.start, reservation.duration, end, zone, planner.now)
    if request:
        reservation.request = str(request)
        if request.names:
            reservation.only_host, reservation.host_count = None, 1
    reservation.tied = bool(parse_request(reservation.request).names)
    reservation.exempt = actor.is_admin
    allowance = allowances.allowance(planner, reservation)
    demand = reserving.checked_demand(planner, reservation, window, list(hosts)).each_need(prefer=devices)
    demand = reserving.within_limits(reservation, demand, window, allowance, zone)
    placement = continuation.place(planner, reservation, demand, window, zone)
    if not placement:
        finder = Finder(planner, demand, None if actor.is_admin else allowance, zone, [reservation.pk])
        raise finder.refusal(reservation, window)
    reservation.state = State.ACTIVE if window.start <= planner.now else State.SCHEDULED
    reservation.duration = window.length
    fields = ("request", "only_host", "host_count", "tied", "exempt", "remarks", "duration")
    planner.put(reservation, placement, *fields)
