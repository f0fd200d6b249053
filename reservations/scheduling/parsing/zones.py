"""Time zones as they are named in an account or in the variable TZ."""

import contextlib
import functools
import re
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from dateutil import tz

from labcore.refusals import Invalid
from labcore.words import quoted

# The rules that dateutil reads rightly. It guesses dates that are left out, and is wrong near midnight.
_CHANGE = r",M\d\d?\.[1-5]\.[0-6](/[1-9])?"
_SURE_RULE = re.compile(rf"[A-Za-z]{{3,}}[+-]?\d\d?(:\d\d)?([A-Za-z]{{3,}}{_CHANGE}{_CHANGE})?", re.ASCII)


class PosixRule(tz.tzstr):
    """A zone written out, such as JST-9. Like a ZoneInfo, it prints as it was named."""

    def __init__(self, rule: str) -> None:
        super().__init__(rule, posix_offset=True)
        self.rule = rule

    def __str__(self) -> str:
        return self.rule


@functools.cache
def zone_names() -> dict[str, str]:
    """Each known zone's name, by its lower-case form."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime", "Factory"})}


def parse_zone(text: str) -> ZoneInfo:
    """A zone of the tz database, in any case."""
    if name := zone_names().get(text.strip().lower()):
        return ZoneInfo(name)
    raise Invalid(f"{quoted(text)} is not a time zone. Use a name such as Europe/Berlin.", code="bad_zone")


@functools.lru_cache(maxsize=256)
def parse_tz_variable(text: str) -> tzinfo | None:
    """A name, a path or a plain rule. None if it is empty, or a file that only the caller's machine has."""
    name = text.strip().removeprefix(":").rpartition("zoneinfo/")[2]
    if not name or name.startswith("/"):
        return None
    if name.lower() not in zone_names() and _SURE_RULE.fullmatch(name):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            rule = PosixRule.instance(name)
            datetime.now(rule).isoformat()  # Raises if an offset is a day or more.
            return rule
    return parse_zone(name)
