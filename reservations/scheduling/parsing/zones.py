"""Time zones as they are named in an account or in the variable TZ."""

import functools
import io
import struct
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from labcore.refusals import Invalid
from labcore.words import quoted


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
def parse_tz_variable(text: str) -> ZoneInfo | None:
    """Any form that TZ takes. None if it is empty or names a file that only the caller's machine has."""
    name = text.strip().removeprefix(":").rpartition("zoneinfo/")[2]
    if not name or name.startswith("/"):
        return None
    if name.lower() not in zone_names() and name.isascii() and any(char.isdigit() for char in name):
        try:
            return _from_posix_rule(name)
        except ValueError:
            pass
    return parse_zone(name)


def _from_posix_rule(rule: str) -> ZoneInfo:
    """zoneinfo reads a rule such as JST-9 only as a TZif file's footer (RFC 8536), so wrap it in one."""
    empty = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)
    zone = ZoneInfo.from_file(io.BytesIO(empty + empty + f"\n{rule}\n".encode()), key=rule)
    datetime.now(zone).isoformat()  # Raises if an offset is a day or more.
    return zone
