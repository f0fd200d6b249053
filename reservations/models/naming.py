"""The one look-up of what somebody names: a host, a device, a person, a project or a slice."""

from typing import TypeVar

from django.db.models import Model, QuerySet

from labcore.refusals import NotFound
from labcore.words import quoted, some

Row = TypeVar("Row", bound=Model)


def find_named(
    rows: QuerySet[Row], name: str, *, column: str = "name", owner: str = "", hint: str = ""
) -> Row:
    """The row with that name, in any case if that leaves no doubt. The refusal lists the names, or `hint`."""
    name = name.strip()
    alike = list(rows.filter(**{f"{column}__iexact": name})) if name.isprintable() else []
    found = [row for row in alike if getattr(row, column) == name] or alike
    if len(found) == 1:
        return found[0]
    hint = hint or f"It has {some(rows.values_list(column, flat=True)) or 'none yet'}."
    raise NotFound(f"{owner or 'This lab'} has no {rows.model._meta.model_name} {quoted(name)}. {hint}")
