"""Words for a reservation's holder and its history."""

from datetime import datetime

from labcore.words import time_text
from reservations.models import Reservation
from reservations.scheduling.placement.obstacles import devices_text
from reservations.scheduling.windows import Window
from reservations.services.core import audit
from reservations.services.core.actors import SYSTEM, Actor, zone_of
from reservations.services.notify import notices
from reservations.services.placement.planner import Planner


def window_of(reservation: Reservation) -> Window:
    assert reservation.start and reservation.end, "A wait with no slot has no window."
    return Window(reservation.start, reservation.end)


def at(planner: Planner, reservation: Reservation, when: datetime) -> str:
    """A time on the holder's clock."""
    return time_text(when, zone_of(reservation.user), planner.now)


def devices(planner: Planner, reservation: Reservation) -> str:
    return "; ".join(devices_text(board, part.device_ids) for board, part in planner.parts_of(reservation))


def place(planner: Planner, reservation: Reservation) -> str:
    """Such as "atlas/gpu2 and gpu3 from 14:00 CET until 18:00 CET"."""
    start, end = window_of(reservation)
    since = f" from {at(planner, reservation, start)}" if start > planner.now else ""
    return f"{devices(planner, reservation)}{since} until {at(planner, reservation, end)}"


def record(
    planner: Planner, reservation: Reservation, action: str, actor: Actor = SYSTEM, why: str = ""
) -> None:
    """Audit a change, with where it leaves the reservation."""
    text = f"Has {place(planner, reservation)}." if reservation.start else f"Waits for {reservation.request}."
    audit.record(f"reservation.{action}", actor, reservation, f"{why} {text}".strip(), now=planner.now)


def tell(
    planner: Planner,
    reservation: Reservation,
    kind: str,
    text: str,
    *,
    urgent: bool = False,
    mail: bool = True,
) -> None:
    notices.tell(
        reservation.user,
        kind,
        text,
        now=planner.now,
        reservation=reservation,
        urgent=urgent,
        mail=mail,
        links=[("Open the reservation", f"/reservations/{reservation.pk}/")],
    )
