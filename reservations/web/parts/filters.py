"""Template filters, which every template has without loading them."""

from datetime import datetime
from typing import TYPE_CHECKING

from django import template

from labcore import words

if TYPE_CHECKING:
    from reservations.web.parts.clock import Clock

register = template.Library()
register.filter("duration", words.duration_text)


@register.filter
def at(when: datetime | None, clock: "Clock") -> str:
    return clock.text(when) if when else ""


@register.filter
def gigabytes(megabytes: float | None) -> str:
    return "–" if megabytes is None else f"{round(megabytes / 1024, 1):g} GB"


@register.filter
def deed(action: str) -> str:
    """An audit action such as reservation.booked, as "Booked"."""
    return action.removeprefix("reservation.").replace(".", " ").replace("_", " ").capitalize()


@register.filter
def hours(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 10 else f"{round(amount, 1):g}"
