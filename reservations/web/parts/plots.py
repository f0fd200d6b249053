"""The geometry of a device's plot over a reservation. The template draws it as SVG."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from reservations.models import Device, Reservation

WIDTH, HEIGHT = 300, 100  # One column is one unit wide, so a week's plot is no larger than an hour's.


@dataclass(frozen=True)
class Plot:
    device: Device
    busy_area: str
    busy_line: str
    memory_line: str


def of_reservation(reservation: Reservation, devices: Sequence[Device], end: datetime) -> list[Plot]:
    """Nothing if there are no figures at all. Unknown stretches are gaps, not zeros."""
    start = reservation.start
    if start is None or end <= start:
        return []
    column = (end - start) / WIDTH
    busy: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    memory: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    samples = reservation.samples.values_list("device", "at", "seconds", "busy_percent", "memory_used_mb")
    for device_id, at, seconds, percent, megabytes in samples.iterator():
        first = max(0, int((at - start) / column))
        last = max(first + 1, round((at + timedelta(seconds=seconds) - start) / column))
        for x in range(first, min(last, WIDTH)):
            if percent is not None:
                busy[device_id][x].append(percent)
            if megabytes is not None:
                memory[device_id][x].append(megabytes)
    if not busy and not memory:
        return []
    plots = []
    for device in devices:
        peaks = {x: max(values) for x, values in memory[device.pk].items()}
        capacity = device.memory_mb or max(peaks.values(), default=0) or 1
        means = {x: sum(values) / len(values) / 100 for x, values in busy[device.pk].items()}
        shares = {x: peak / capacity for x, peak in peaks.items()}
        plots.append(Plot(device, path(means, closed=True), path(means), path(shares)))
    return plots


def path(shares: dict[int, float], *, closed: bool = False) -> str:
    """An SVG path through each column's share of the height, broken where a column is missing."""
    steps = []
    for x in sorted(shares):
        y = f"{HEIGHT * (1 - min(1, max(0, shares[x]))):.0f}"
        if x - 1 not in shares:
            steps.append(f"M{x} {HEIGHT}V{y}" if closed else f"M{x} {y}")
        steps.append(f"L{x + 0.5} {y}")
        if x + 1 not in shares:
            steps.append(f"H{x + 1}V{HEIGHT}Z" if closed else f"H{x + 1}")
    return "".join(steps)
