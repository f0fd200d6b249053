"""A reservation in words, so that a client need not work with times."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from itertools import groupby

from labcore.words import duration_text, listing, plural, time_text
from reservations.models import Device, Reservation

ENDINGS = {
    "expired": "It expired",
    "released": "It was released",
    "cancelled": "It was cancelled",
    "finished": "Its command finished",
    "crashed": "Its command crashed",
    "idle": "It was released as idle",
    "no_show": "It was released as never used",
    "reclaimed": "An admin reclaimed it",
    "unavailable": "It ended for lack of a device",
}


def devices_text(reservation: Reservation, devices: Sequence[Device]) -> str:
    """Such as "2 GPUs on atlas (gpu2, gpu3)". `devices` are in order of host."""
    if not devices:
        return reservation.request
    places = [
        f"{host.name} ({', '.join(device.label for device in its)})"
        for host, its in groupby(devices, lambda device: device.host)
    ]
    return f"{plural(len(devices), 'GPU' if devices[0].kind == 'gpu' else 'TPU chip')} on {listing(places)}"


def summary(reservation: Reservation, what: str, zone: tzinfo, now: datetime) -> str:
    head = f"{reservation}: {what}"
    if reservation.state == Reservation.State.ENDED:
        when = f" at {time_text(reservation.end, zone, now)}" if reservation.end else ""
        return f"{head}. {ENDINGS.get(reservation.end_reason, 'It ended')}{when}."
    if reservation.start is None or reservation.end is None:
        return f"{head} for {duration_text(reservation.duration)}, waiting behind earlier waits for a slot."
    start, end = time_text(reservation.start, zone, now), time_text(reservation.end, zone, now)
    length = duration_text(reservation.end - reservation.start)
    if reservation.state == Reservation.State.WAITING:
        return f"{head} for {length}, waiting. It starts by {start} at the latest."
    if reservation.state == Reservation.State.SCHEDULED:
        return f"{head} from {start} until {end} ({length})."
    return f"{head} until {end}, {duration_text(reservation.end - now)} from now."
