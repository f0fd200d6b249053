"""Which rule a booking breaks, with the figures that say by how much and what would fit."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar


@dataclass(frozen=True)
class Breach:
    rule: ClassVar[str]  # The policy key.
    project: str  # Whose limit it is; empty for the person's own.


@dataclass(frozen=True)
class TooShort(Breach):
    rule = "min_duration"
    limit: timedelta
    length: timedelta


@dataclass(frozen=True)
class TooLong(Breach):
    rule = "max_duration"
    limit: timedelta
    length: timedelta
    latest_end: datetime


@dataclass(frozen=True)
class TooFarAhead(Breach):
    rule = "horizon"
    limit: timedelta
    ahead: timedelta
    latest_start: datetime


@dataclass(frozen=True)
class TooManyDevices(Breach):
    rule = "max_devices"
    limit: int
    total: int
    room: int = 0  # How many more would fit.
    latest_end: datetime | None = None  # For an extension.
    later_start: datetime | None = None


@dataclass(frozen=True)
class TooManyHours(Breach):
    rule = "max_device_hours"
    limit: int
    total: float
    asked: float
    latest_end: datetime | None
    quota_free: timedelta
