"""Keeps a failure with one row from stopping the work on all the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta

from django.db import connection, transaction

from reservations.services.core import health
from reservations.services.core.locking import DATABASE_ERRORS

log = logging.getLogger(__name__)

LOG_EVERY = timedelta(minutes=10)  # The sweep meets the same row every two seconds.

_logged: dict[str, datetime] = {}


@contextmanager
def contained(what: str, now: datetime) -> Iterator[None]:
    """If the block fails, its part of the transaction is undone, and the caller goes on."""
    try:
        with transaction.atomic() if connection.in_atomic_block else nullcontext():
            yield
    except DATABASE_ERRORS:
        raise
    except Exception:
        report_skipped(what, now)


def report_skipped(what: str, now: datetime) -> None:
    """Call while handling the exception. The log gets it, and the admins' banner points there."""
    if what not in _logged or abs(now - _logged[what]) > LOG_EVERY:
        _logged[what] = now
        log.exception("Skipped %s.", what)
    health.beat(health.SKIPPED, now)
