"""The record of every change."""

from datetime import datetime

from reservations.models import AuditRecord, Reservation
from reservations.services.core.actors import Actor


def record(action: str, actor: Actor, subject: object, text: str = "", *, now: datetime) -> None:
    AuditRecord.objects.create(
        at=now,
        action=action,
        actor=str(actor),
        subject=str(subject),
        text=text,
        reservation=subject if isinstance(subject, Reservation) else None,
    )
