"""How devices stand now: who holds each, what keeps it from being booked, and when it is next free."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from labcore.words import listing
from reservations.models import Allocation, Device, Maintenance, Reservation

State = Literal[
    "free",
    "booked",
    "unbooked_use",
    "maintenance",
    "quarantined",
    "failed",
    "unmanaged",
    "offline",
    "retired",
]


@dataclass(frozen=True)
class Standing:
    state: State
    reason: str
    holder: Reservation | None
    next_free: datetime | None  # None if no time can be promised.


def trouble(device: Device) -> tuple[State, str] | None:
    """What keeps the device from being booked for now, with no known end. It reads `device.host`."""
    if device.retired or device.host.retired:
        return "retired", "An admin took it out of service."
    if not device.host.online:
        return "offline", f"{device.host.name} is not reporting."
    if device.fault:
        return "failed", device.fault
    if device.quarantine:
        return "quarantined", device.quarantine
    if device.unmanaged:
        return "unmanaged", device.unmanaged
    return None


def of_devices(devices: Sequence[Device], now: datetime) -> dict[int, Standing]:
    """By device id, in three queries. The devices' hosts must be loaded."""
    taken: dict[int, list[tuple[datetime, datetime]]] = defaultdict(list)
    held = {}
    live = Allocation.objects.filter(device__in=devices, live=True, end__gt=now)
    for device_id, start, end, reservation_id in live.values_list("device", "start", "end", "reservation"):
        taken[device_id].append((start, end))
        if start <= now:
            held[device_id] = reservation_id
    holders = Reservation.objects.select_related("user").in_bulk(set(held.values()))
    windows = defaultdict(list)
    for window in Maintenance.objects.filter(end__gt=now):
        windows[window.host_id].append(window)

    standings = {}
    for device in devices:
        holder = holders.get(held.get(device.pk))
        closed = [window for window in windows[device.host_id] if window.device_id in (None, device.pk)]
        free = _first_gap([*taken[device.pk], *((window.start, window.end) for window in closed)], now)
        if stopped := trouble(device):
            standing = Standing(*stopped, holder, None)
        elif holder:
            standing = Standing("booked", "", holder, free)
        elif current := next((window for window in closed if window.start <= now), None):
            standing = Standing("maintenance", current.reason, None, free)
        elif device.unbooked_users:
            names = listing(name or "an unknown user" for name in device.unbooked_users)
            standing = Standing("unbooked_use", f"In use by {names} with no reservation.", None, None)
        else:
            standing = Standing("free", "", None, free)
        standings[device.pk] = standing
    return standings


def _first_gap(spans: Iterable[tuple[datetime, datetime]], now: datetime) -> datetime:
    free = now
    for start, end in sorted(spans):
        if start > free:
            break
        free = max(free, end)
    return free
