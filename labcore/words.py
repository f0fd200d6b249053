"""Times, durations and counts as people read them."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo

LONGEST_QUOTE = 60


def plural(count: float, noun: str, many: str = "") -> str:
    """Such as "1 GPU" or "2 GPUs"."""
    return f"{count:g} {noun if count == 1 else many or noun + 's'}"


def listing(items: Iterable[str], joiner: str = "and") -> str:
    """Such as "a, b and c"."""
    *rest, last = list(items) or [""]
    return f"{', '.join(rest)} {joiner} {last}" if rest else last


def quoted(text: str) -> str:
    """What somebody typed, short and printable, for an error message."""
    shown = "".join(char if char.isprintable() else "?" for char in text[:LONGEST_QUOTE])
    return f'"{shown}…"' if len(text) > LONGEST_QUOTE else f'"{shown}"'


def zone_text(when: datetime, zone: tzinfo) -> str:
    """Such as "CET", or "UTC+04" for a zone that has no abbreviation."""
    name = when.astimezone(zone).tzname() or "UTC"
    return f"UTC{name}" if name[0] in "+-" else name


def time_text(when: datetime, zone: tzinfo, now: datetime) -> str:
    """Such as "18:05 CET" today, else "Mon 1 Mar 09:00 CET". Never "tomorrow": mail is read later."""
    local, today = when.astimezone(zone), now.astimezone(zone).date()
    clock = f"{local:%H:%M} {zone_text(when, zone)}"
    if local.date() == today:
        return clock
    year = "" if local.year == today.year else f" {local.year}"
    return f"{local:%a} {local.day} {local:%b}{year} {clock}"


def duration_text(duration: timedelta) -> str:
    """The two largest units, such as "45 s", "4 h", "1 h 30 min" or "2 d 3 h"."""
    seconds = max(0, round(duration.total_seconds()))
    if seconds < 60:
        return f"{seconds} s"
    minutes = (seconds + 30) // 60
    if seconds < 300:
        parts = zip(divmod(seconds, 60), ("min", "s"), strict=True)
    elif minutes < 48 * 60:
        parts = zip(divmod(minutes, 60), ("h", "min"), strict=True)
    else:
        parts = zip(divmod((minutes + 30) // 60, 24), ("d", "h"), strict=True)
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def iso_text(when: datetime, zone: tzinfo = UTC) -> str:
    """The exact instant, in the form that `parse_time` reads back."""
    return when.astimezone(zone).isoformat()
