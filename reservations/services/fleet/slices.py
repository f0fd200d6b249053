"""TPU hosts that are booked together or not at all."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from labcore.refusals import Busy, Invalid
from labcore.words import listing, quoted, some
from reservations.models import Allocation, Device, Host, Slice
from reservations.services.core import audit, background, wake
from reservations.services.core.actors import Actor, require_admin
from reservations.services.core.locking import placement_lock


def define(name: str, host_names: Iterable[str], *, actor: Actor, now: datetime) -> Slice:
    """Make a slice, or change which hosts one has."""
    require_admin(actor)
    name = name.strip().lower()
    if not re.fullmatch("[a-z][a-z0-9_-]{0,63}", name):
        raise Invalid(
            f"{quoted(name)} cannot name a slice. Begin with a letter; add letters, digits, - and _."
        )
    with placement_lock():
        hosts = sorted({Host.named(host) for host in host_names}, key=str)
        _check(name, hosts)
        found, _ = Slice.objects.get_or_create(name=name)
        if set(hosts) != set(found.hosts.all()):
            _require_unbooked([*hosts, *found.hosts.all()])
            wake.hosts_changed(host.pk for host in [*hosts, *found.hosts.all()])
            found.hosts.set(hosts)
            audit.record("slice.defined", actor, name, listing(map(str, hosts)), now=now)
            background.soon("sweep")
    return found


def remove(group: Slice, *, actor: Actor, now: datetime) -> None:
    """Its hosts are booked one by one again. Its reservations stand."""
    require_admin(actor)
    with placement_lock():
        wake.hosts_changed(group.hosts.values_list("pk", flat=True))
        if Slice.objects.filter(pk=group.pk).delete()[0]:
            audit.record("slice.removed", actor, group.name, now=now)
            background.soon("sweep")


def _check(name: str, hosts: Sequence[Host]) -> None:
    if len(hosts) < 2:
        raise Invalid("A slice has at least two hosts. One host is already booked whole.")
    chips = set(Device.objects.filter(host__in=hosts, kind="tpu", retired=False).values_list("host", "model"))
    for host in hosts:
        if host.retired:
            raise Invalid(f"{host} is retired. Put it back in service first.")
        if all(host.pk != host_id for host_id, _ in chips):
            raise Invalid(
                f"{host} has reported no TPU. A slice is made of TPU hosts whose agents have joined."
            )
        if host.slice and host.slice.name != name:
            raise Invalid(f"{host} is part of the slice {host.slice}. Remove that one first.")
    if len(models := {model for _, model in chips}) > 1:
        raise Invalid(f"A slice's hosts are of one generation, and these have {listing(sorted(models))}.")


def _require_unbooked(hosts: Sequence[Host]) -> None:
    held = Allocation.objects.filter(live=True, device__host__in=hosts).values_list("reservation", flat=True)
    if numbers := some(map(str, held)):
        raise Busy(
            f"These hosts are booked as they are grouped now (reservations {numbers}). "
            "Release those, or define the slice once they have ended.",
            next_start=None,
        )
