"""Windows in which a device or a host takes no booking."""

from dataclasses import dataclass
from datetime import datetime

from django.db import transaction

from labcore.refusals import Invalid
from labcore.text import plain
from labcore.time_words import time_text
from reservations.models import Allocation, Maintenance, NoticeKind, Reservation, User
from reservations.scheduling.clock import Clock
from reservations.scheduling.parsing.times import checked_window
from reservations.scheduling.windows import Window
from reservations.services.booking import drafts
from reservations.services.core import audit, background
from reservations.services.core.actors import Actor, require_admin, zone_of
from reservations.services.core.locking import placement_lock
from reservations.services.fleet import targets
from reservations.services.placement import messages, rerouting
from reservations.services.placement.planner import Planner, planning


@dataclass(frozen=True)
class Impact:
    maintenance: Maintenance
    moved: list[Reservation]
    stuck: list[Reservation]  # They stand, and their holders are told.


def schedule(
    target: str,
    start: datetime | None,
    end: datetime,
    reason: str = "",
    *,
    dry_run: bool = False,
    actor: Actor,
    now: datetime,
) -> Impact:
    """Close a host or a device from `start`, or from now. A dry run shows what is hit and changes nothing."""
    require_admin(actor)
    if len(reason) > drafts.LONGEST_NOTE:
        raise Invalid(f"The reason has {len(reason)} characters. Shorten it to {drafts.LONGEST_NOTE}.")
    span = checked_window(start, None, end, Clock(zone_of(actor.user), now))
    with placement_lock():
        with planning(now) as planner:
            maintenance = _maintenance_on(target.strip())
            maintenance.start, maintenance.end, maintenance.reason = (
                span.start,
                span.end,
                plain(reason).strip(),
            )
            maintenance.save()
            audit.record(
                "maintenance.scheduled",
                actor,
                _target(maintenance),
                _describe(maintenance, None, now),
                now=now,
            )
            impact = _clear(planner, maintenance)
        if dry_run:
            transaction.set_rollback(True)
            maintenance.pk = None
    return impact


def cancel(maintenance: Maintenance, *, actor: Actor, now: datetime) -> None:
    require_admin(actor)
    with placement_lock():
        if Maintenance.objects.filter(pk=maintenance.pk).delete()[0]:
            audit.record(
                "maintenance.cancelled",
                actor,
                _target(maintenance),
                _describe(maintenance, None, now),
                now=now,
            )
            background.soon("sweep")


def _maintenance_on(text: str) -> Maintenance:
    target = targets.find(text)
    if not target.whole_host and len(target.devices) > 1:
        raise Invalid("Maintenance is of one device or of a whole host. Plan it for each device in turn.")
    return Maintenance(host=target.host, device=None if target.whole_host else target.devices[0])


def _clear(planner: Planner, maintenance: Maintenance) -> Impact:
    hit = Allocation.objects.live().overlapping(Window(maintenance.start, maintenance.end))
    hit = (
        hit.filter(device=maintenance.device)
        if maintenance.device
        else hit.filter(device__host=maintenance.host)
    )
    impact = Impact(maintenance, [], [])
    for reservation in Reservation.objects.for_placement().filter(pk__in=hit.values("reservation")):
        why = _describe(maintenance, reservation.user, planner.now)
        begun = reservation.has_begun(planner.now)
        if not begun and rerouting.reroute(planner, reservation, why):
            impact.moved.append(reservation)
            continue
        impact.stuck.append(reservation)
        text = f"{reservation} runs into maintenance. {why} It stands, but its work may be interrupted."
        messages.tell(planner, reservation, NoticeKind.CHANGED, text, urgent=begun)
    return impact


def _target(maintenance: Maintenance) -> str:
    return str(maintenance.device or maintenance.host)


def _describe(maintenance: Maintenance, reader: User | None, now: datetime) -> str:
    start, end = (time_text(when, zone_of(reader), now) for when in (maintenance.start, maintenance.end))
    why = f" ({maintenance.reason})" if maintenance.reason else ""
    return f"{_target(maintenance)} is under maintenance from {start} until {end}{why}."
