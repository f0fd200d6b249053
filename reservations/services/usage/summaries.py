"""How well a session used its devices."""

from datetime import datetime, timedelta
from typing import TypedDict, cast

from django.db.models import F, Max, Q, QuerySet, Sum

from labcore.words import devices_text
from reservations.models import Device, Reservation, Sample, Session
from reservations.scheduling.devices import IDLE_BELOW_PERCENT
from reservations.services.core.containment import contained

WAITING_BELOW_PERCENT = 30
JUDGED_AFTER_SECONDS = 60  # A shorter job is mostly start-up.
LAST_SAMPLE_DELAY = timedelta(minutes=1)
BATCH = 500


class DeviceUse(TypedDict):
    """None is unknown."""

    name: str
    peak_memory_mb: int | None
    mean_busy_percent: float | None


class Summary(TypedDict):
    devices: list[DeviceUse]
    remarks: list[str]


def summary(session: Session) -> Summary:
    """The figures so far, while the session runs."""
    if session.summary is not None:
        return cast(Summary, session.summary)
    samples = session.reservation.samples.all()
    devices = Device.objects.filter(allocations__reservation=session.reservation)
    if not session.booked:
        # A host reports the new process just after the session begins, and that starts a sample.
        samples = samples.filter(at__gte=session.started - timedelta(seconds=1))
        samples = samples.filter(at__lt=session.ended) if session.ended else samples
        devices = devices.filter(host=session.host_id)
    return _summarize(samples, devices.filter(key__in=session.devices) if session.devices else devices)


def summarize(reservation: Reservation) -> Summary:
    """The same for a whole reservation."""
    return _summarize(reservation.samples.all(), Device.objects.filter(allocations__reservation=reservation))


def store_due(now: datetime) -> None:
    """Keep ended sessions' summaries, before their samples are rolled up."""
    due = Session.objects.filter(summary__isnull=True, ended__lt=now - LAST_SAMPLE_DELAY)
    for session in due.select_related("reservation")[:BATCH]:
        with contained(f"the summary of session {session.uuid}", now):
            session.summary = summary(session)
            session.save(update_fields=["summary"])


def remarks(devices: list[DeviceUse], noun: str) -> list[str]:
    busy = {use["name"]: use["mean_busy_percent"] for use in devices if use["mean_busy_percent"] is not None}
    if not devices or len(busy) < len(devices):
        return []
    used = [name for name, percent in busy.items() if percent >= IDLE_BELOW_PERCENT]
    subject = {1: f"The {noun} was", 2: f"Both {noun}s were"}.get(len(busy), f"All {len(busy)} {noun}s were")
    if not used:
        return [f"{subject} idle nearly all the time. Check that the program does not run on the CPU."]
    if len(used) < len(busy):
        return [
            f"Only {len(used)} of {len(busy)} {noun}s {'was' if len(used) == 1 else 'were'} used: "
            f"{devices_text(used)}. Book fewer, or launch one process for each."
        ]
    if max(busy.values()) < WAITING_BELOW_PERCENT:
        return [
            f"{subject} mostly waiting (busy {sum(busy.values()) / len(busy):.0f}% of the time), which is "
            "usually for data. Try more loader workers, or data on a local disk."
        ]
    return []


def _summarize(samples: QuerySet[Sample], devices: QuerySet[Device]) -> Summary:
    rows = samples.values("device").annotate(
        peak=Max("memory_used_mb"),
        measured=Sum("seconds", filter=Q(busy_percent__isnull=False), default=0),
        weighted=Sum(F("seconds") * F("busy_percent"), default=0),
    )
    figures = {row["device"]: row for row in rows}
    uses: list[DeviceUse] = []
    noun = "GPU"
    for device in devices.select_related("host").order_by("host__name", "number"):
        row = figures.get(device.pk)
        mean = round(row["weighted"] / row["measured"], 1) if row and row["measured"] else None
        uses.append(
            {"name": device.name, "peak_memory_mb": row["peak"] if row else None, "mean_busy_percent": mean}
        )
        noun = "GPU" if device.kind == "gpu" else "chip"
    long_enough = any(row["measured"] >= JUDGED_AFTER_SECONDS for row in figures.values())
    return {"devices": uses, "remarks": remarks(uses, noun) if long_enough else []}
