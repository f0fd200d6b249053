"""Whether a device can be booked, and whether it is in use."""

from collections.abc import Iterable
from enum import Enum, StrEnum, auto
from typing import NamedTuple

IDLE_BELOW_PERCENT = 5


class DeviceStatus(StrEnum):
    FREE = "free"
    BOOKED = "booked"
    UNBOOKED_USE = "unbooked_use"
    MAINTENANCE = "maintenance"
    QUARANTINED = "quarantined"
    FAILED = "failed"
    UNMANAGED = "unmanaged"
    OFFLINE = "offline"
    RETIRED = "retired"


class Outage(NamedTuple):
    """Why nobody can book a device, with no known end. `Device.outage` finds it."""

    status: DeviceStatus
    reason: str = ""  # In its host's words.


class Use(Enum):
    BUSY = auto()  # There is work, and it is not known to be idle: missing figures are not idleness.
    IDLE = auto()  # There is a process, and it is known to do nothing.
    EMPTY = auto()
    UNKNOWN = auto()

    @property
    def in_use(self) -> bool:
        return self in (Use.BUSY, Use.IDLE)

    @property
    def known_idle(self) -> bool:
        return self in (Use.IDLE, Use.EMPTY)

    @classmethod
    def of(cls, occupied: bool | None, busy_percent: float | None) -> "Use":
        """Of one device. None is unknown."""
        if not occupied:
            return cls.UNKNOWN if occupied is None else cls.EMPTY
        return cls.IDLE if busy_percent is not None and busy_percent < IDLE_BELOW_PERCENT else cls.BUSY

    @classmethod
    def together(cls, uses: Iterable["Use"]) -> "Use":
        """In use if any is, and known to be idle only if all are."""
        found = set(uses)
        known_idle = all(use.known_idle for use in found)
        if any(use.in_use for use in found):
            return cls.IDLE if known_idle else cls.BUSY
        return cls.EMPTY if known_idle else cls.UNKNOWN
