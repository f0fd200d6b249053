"""Holds a booking against the limits of its user and its project."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo

from labcore.refusals import Forbidden
from labcore.words import duration_text, plural, time_text
from reservations.scheduling.limits.policy_keys import Limits
from reservations.scheduling.windows import Load, Window, crowded, first_gap, levels

HOUR = timedelta(hours=1)
ALWAYS = Window(datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC))


@dataclass(frozen=True)
class Account:
    limits: Limits
    project: str = ""  # Empty for a person's own.
    loads: tuple[Load, ...] = ()  # Its other reservations.

    def barred(self, count: int) -> list[Window]:
        most = self.limits.max_devices
        if most is None:
            return []
        return [ALWAYS] if count > most else crowded(self.loads, most - count)


@dataclass(frozen=True)
class Allowance:
    """What one person may book, in one project, at one moment."""

    accounts: tuple[Account, ...]
    now: datetime
    quota_free: timedelta = timedelta()
    min_duration: timedelta | None = None

    @property
    def max_duration(self) -> timedelta | None:
        return min(filter(None, (account.limits.max_duration for account in self.accounts)), default=None)

    @property
    def horizon(self) -> timedelta | None:
        return min(filter(None, (account.limits.horizon for account in self.accounts)), default=None)

    def alone(self) -> "Allowance":
        """As it will be once all of their other reservations have ended."""
        return replace(self, accounts=tuple(replace(account, loads=()) for account in self.accounts))

    def unbounded(self) -> "Allowance":
        """With no rule on length."""
        accounts = (replace(one, limits=replace(one.limits, max_duration=None)) for one in self.accounts)
        return replace(self, accounts=tuple(accounts), min_duration=None)

    def barred(self, count: int) -> list[Window]:
        return [window for account in self.accounts for window in account.barred(count)]

    def breach(
        self, window: Window, count: int, zone: tzinfo, had_until: datetime | None = None
    ) -> Forbidden | None:
        """The first rule that the booking breaks. For an extension, `had_until` is the end that it has."""
        if self.min_duration and not had_until and window.length < self.min_duration:
            shortest = duration_text(self.min_duration)
            text = f"this lasts {duration_text(window.length)}. Ask for {shortest} or more"
            return _refusal("min_duration", Account(Limits()), shortest, text)
        for account in self.accounts:
            for rule, limit, text in self._breaches(account, window, count, zone, had_until):
                return _refusal(rule, account, limit, text)
        return None

    def latest_end(self, window: Window, count: int, end: datetime) -> datetime:
        """How far towards `end` the limits let a reservation be extended."""
        if self.max_duration:
            end = min(end, window.start + self.max_duration)
        for account in self.accounts:
            added = Window(max(window.end, self.now), end)
            end = min([end, *(full.start for full in account.barred(count) if added.overlaps(*full))])
            if account.limits.max_device_hours is not None:
                end = min(end, self._quota_end(account, window.start, count))
        return max(end, window.end)

    def _breaches(
        self, account: Account, window: Window, count: int, zone: tzinfo, had_until: datetime | None
    ) -> Iterator[tuple[str, str, str]]:
        limits, who = account.limits, "it" if account.project else "you"

        def at(when: datetime) -> str:
            return time_text(when, zone, self.now)

        if limits.max_duration and window.length > limits.max_duration:
            longest, length = duration_text(limits.max_duration), duration_text(window.length)
            length = f"just over {length}" if length == longest else length
            fits = f"{longest} would fit, until {at(window.start + limits.max_duration)}"
            yield "max_duration", longest, f"this would last {length}. {fits}"
        if limits.horizon and not had_until and window.start > self.now + limits.horizon:
            ahead, last = duration_text(window.start - self.now), at(self.now + limits.horizon)
            text = f"this starts in {ahead}. A start up to {last} would fit"
            yield "horizon", duration_text(limits.horizon), text
        if (most := limits.max_devices) is not None:
            added = Window(max(had_until or window.start, self.now), window.end)
            held = max((n for since, to, n in levels(account.loads) if added.overlaps(since, to)), default=0)
            if held + count > most:
                options = [f"{most - held} more would fit"] if most > held and not had_until else []
                if had_until:
                    last_end = self.latest_end(Window(window.start, had_until), count, window.end)
                    options.append(f"an end up to {at(last_end)} would fit")
                elif count <= most:
                    later = first_gap(account.barred(count), window.start, window.length)
                    options.append(f"this would fit from {at(later)}")
                advice = ", or ".join(options) or "an admin can raise the limit"
                text = f"{who} would hold {held + count}. {advice[0].upper()}{advice[1:]}"
                yield "max_devices", f"{plural(most, 'device')} at once", text
        if (hours := limits.max_device_hours) is not None:
            last_end = self._quota_end(account, window.start, count)
            if window.end > last_end:
                asked = round(self._ahead(((*window, count),)) / HOUR, 1)
                total = round(self._ahead(account.loads) / HOUR + asked, 1)
                fits = (
                    f"An end up to {at(last_end)} would fit"
                    if last_end - window.start >= timedelta(minutes=1)
                    else f"The next {duration_text(self.quota_free)} are free, and a release gives hours back"
                )
                text = f"{who} would have {total:g}, {asked:g} of them from this. {fits}"
                yield "max_device_hours", f"{plural(hours, 'device-hour')} booked ahead", text

    def _ahead(self, loads: tuple[Load, ...]) -> timedelta:
        counted = self.now + self.quota_free
        return sum(((end - max(start, counted)) * n for start, end, n in loads if end > counted), timedelta())

    def _quota_end(self, account: Account, start: datetime, count: int) -> datetime:
        left = max(HOUR * (account.limits.max_device_hours or 0) - self._ahead(account.loads), timedelta())
        return max(start, self.now + self.quota_free) + left // count


def _refusal(rule: str, account: Account, limit: str, text: str) -> Forbidden:
    whose = f"The project {account.project}'s" if account.project else "The rule"
    return Forbidden(f"{whose} {rule} is {limit}, and {text}.", code="policy", rule=rule)
