"""When one reservation continues another, so that work runs on with no hand-over, warning or signal."""

from collections.abc import Collection, Hashable, Iterable
from typing import Protocol

from labcore.codes import Origin

# A run's reservation is its one command's: nothing runs on into it, or out of it.
NEVER_CONTINUED = frozenset({Origin.RUN})


class Holding(Protocol):
    """A reservation, as the server or the agent has it."""

    @property
    def user(self) -> Hashable: ...

    @property
    def origin(self) -> str: ...


def may_continue(earlier: Holding, later: Holding) -> bool:
    """Whether work runs on from one into the other, on a device where they meet."""
    return earlier.user == later.user and NEVER_CONTINUED.isdisjoint([earlier.origin, later.origin])


def is_continued(
    ending: Holding, devices: Collection[Hashable], following: Iterable[tuple[Holding, Iterable[Hashable]]]
) -> bool:
    """Whether nothing is ended on `devices`, given the reservations that start at its end, with theirs."""
    taken_over = {device for later, theirs in following if may_continue(ending, later) for device in theirs}
    return taken_over.issuperset(devices)
