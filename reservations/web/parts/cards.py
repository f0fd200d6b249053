"""A reservation as the pages show it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlencode

from django.urls import reverse

from labcore.requests import parse_request
from reservations.models import Allocation, Device, Host, Reservation
from reservations.presenting import sentences
from reservations.presenting.devices import model_request
from reservations.web.parts.forms import typed_duration

TONES = {"active": "good", "scheduled": "info", "waiting": "warn", "crashed": "bad", "reclaimed": "bad"}


@dataclass(frozen=True)
class ReservationCard:
    reservation: Reservation
    devices: list[Device]

    @property
    def title(self) -> str:
        return sentences.devices_text(self.reservation, self.devices)

    @property
    def hosts(self) -> list[Host]:
        return list(dict.fromkeys(device.host for device in self.devices))

    @property
    def simulated(self) -> bool:
        return any(host.simulated for host in self.hosts)

    @property
    def state(self) -> str:
        return (self.reservation.end_reason or self.reservation.state).replace("_", " ")

    @property
    def tone(self) -> str:
        return TONES.get(self.state, "")

    @property
    def length(self) -> timedelta:
        row = self.reservation
        return row.end - row.start if row.start and row.end else row.duration

    def lines(self) -> list[str]:
        """What to type to get to work."""
        name = self.reservation.user.unix_name
        # An address is the host's own word, and must not become an option of ssh.
        targets = [f"{name + '@' if name else ''}{host.address or host.name}" for host in self.hosts]
        logins = [shlex.join(["ssh", *["--"] * target.startswith("-"), target]) for target in targets]
        if self.reservation.origin != "reserve":
            return [*logins, f"labctl show {self.reservation.pk}"]
        return [*logins, "labctl run -- python train.py"]

    def cautions(self) -> list[str]:
        """Where the booking is not, or not yet, true on the host."""
        row = self.reservation
        if row.state == Reservation.State.ENDED:
            return []
        found = (
            []
            if row.user.unix_name
            else [f"{row.user} has no Unix name, so no host lets them in. Ask an admin."]
        )
        for host in self.hosts:
            if not host.online:
                found.append(f"{host} is offline. The reservation stands, but changes to it are unconfirmed.")
            elif host.enforcement != "enforced":
                found.append(f"{host} does not keep others off these devices. {host.enforcement_reason}")
        if row.state == Reservation.State.ACTIVE:
            late = (d for d in self.devices if d.host.online and d.waiting_for and d.granted != str(row.uuid))
            found += [f"{device} is not open yet: it is waiting for {device.waiting_for}." for device in late]
        return found

    def again(self) -> str:
        """The address of a search for the same."""
        row = self.reservation
        request = parse_request(row.request)
        query: dict[str, object] = {"duration": typed_duration(row.duration), "note": row.note}
        if request.names:
            query["devices"] = row.request
        else:
            named = request.model and self.devices
            query["model"] = model_request(request.kind, self.devices[0].model) if named else request.kind
            query["count"] = request.count if request.kind == "gpu" else 1
            query["hosts"] = row.host_count if row.host_count > 1 else ""
        return f"{reverse('find-slot')}?{urlencode({name: value for name, value in query.items() if value})}"


def cards(rows: Sequence[Reservation]) -> list[ReservationCard]:
    """In one query. The rows should come with their users."""
    devices = defaultdict(list)
    held = Allocation.objects.filter(reservation__in=rows).select_related("device__host")
    for allocation in held.order_by("device__host__name", "device__number"):
        devices[allocation.reservation_id].append(allocation.device)
    return [ReservationCard(row, devices[row.pk]) for row in rows]
