"""The one lab-wide lock around placement."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection, transaction

PLACEMENT_LOCK = 0x6C616263


@contextmanager
def placement_lock() -> Iterator[None]:
    """A transaction that no other placement runs beside. It may be nested.

    Take it before any row lock. SQLite needs nothing more: its transactions begin IMMEDIATE.
    """
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [PLACEMENT_LOCK])
        yield
