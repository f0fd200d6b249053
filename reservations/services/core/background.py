"""Asks for background work now, instead of at its next turn."""

from typing import Literal

from django.db import transaction

from reservations import celery
from reservations.services.core import courier


def soon(task: Literal["sweep", "send_mail"]) -> None:
    """Enqueue the task once the transaction commits. This never waits and never fails."""
    if celery.has_workers():
        transaction.on_commit(lambda: courier.send(lambda: celery.enqueue(task)), robust=True)
