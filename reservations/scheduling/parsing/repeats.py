"""The starts of a repeating booking, on the booker's wall clock."""

import itertools
import re
from datetime import datetime, tzinfo

from dateutil import rrule

from labcore.refusals import Invalid
from labcore.words import quoted

MOST_OCCURRENCES = 200
_ALIASES = {"daily": "day", "weekly": "week", "fortnight": "2 weeks", "weekdays": "weekday"}


def wall_times(
    first: datetime, zone: tzinfo, every: str, count: int | None, until: datetime | None
) -> list[datetime]:
    """Times with no zone, so that 19:00 stays 19:00 over a daylight-saving change."""
    if (count is None) == (until is None):
        raise _refusal("Say how many times it repeats, or until when, but not both.")
    wall = first.astimezone(zone).replace(tzinfo=None)
    times = iter(_rule(every, wall))
    if until:
        last = until.astimezone(zone).replace(tzinfo=None)
        times = itertools.takewhile(lambda time: time <= last, times)
    found = list(itertools.islice(times, MOST_OCCURRENCES + 1))
    if count is not None and 0 < count <= MOST_OCCURRENCES:
        found = found[:count]
    if not 0 < len(found) <= MOST_OCCURRENCES:
        raise _refusal(
            f"A repeating booking has from 1 to {MOST_OCCURRENCES} occurrences. Change how it ends."
        )
    return found


def _rule(every: str, first: datetime) -> rrule.rrule:
    typed = " ".join(every.lower().split()).removeprefix("every ")
    typed = _ALIASES.get(typed, typed)
    if typed == "weekday":
        return rrule.rrule(rrule.DAILY, first, byweekday=range(5))
    found = re.fullmatch("(?:([1-9][0-9]?) ?)?(d|days?|w|weeks?)", typed)
    if not found:
        raise _refusal(f"It cannot repeat every {quoted(every)}. Write day, weekday, week or 2 weeks.")
    return rrule.rrule(
        rrule.DAILY if found[2][0] == "d" else rrule.WEEKLY, first, interval=int(found[1] or 1)
    )


def _refusal(message: str) -> Invalid:
    return Invalid(message, code="bad_repeat")
