"""Half-open stretches of time."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

INSTANT = timedelta(microseconds=1)

Load = tuple[datetime, datetime, int]  # From, until, and how many devices.


class Window(NamedTuple):
    start: datetime
    end: datetime

    @property
    def length(self) -> timedelta:
        return self.end - self.start

    def overlaps(self, start: datetime, end: datetime) -> bool:
        return self.start < end and start < self.end


def levels(loads: Iterable[Load]) -> list[Load]:
    """The loads added up, in time order."""
    steps: defaultdict[datetime, int] = defaultdict(int)
    for start, end, count in loads:
        steps[start] += count
        steps[end] -= count
    times = sorted(steps)
    total, found = 0, []
    for start, end in pairwise(times):
        total += steps[start]
        found.append((start, end, total))
    return found


def crowded(loads: Iterable[Load], most: int) -> list[Window]:
    """When the loads add up to more than `most`, in time order."""
    return [Window(start, end) for start, end, total in levels(loads) if total > most]


def first_gap(barred: Iterable[Window], start: datetime, length: timedelta) -> datetime:
    """The earliest start from `start` that keeps clear of windows given in order of their starts."""
    for window in barred:
        if window.start >= start + length:
            break
        start = max(start, window.end)
    return start
