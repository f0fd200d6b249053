"""Finds the host or devices that an admin names: `atlas`, `atlas/gpu2` or `atlas/gpu2,atlas/gpu3`."""

from dataclasses import dataclass

from labcore.refusals import Invalid, NotFound
from labcore.words import listing, quoted
from reservations.models import Device, Host

MOST_LISTED = 12


@dataclass(frozen=True)
class Target:
    host: Host
    devices: tuple[Device, ...]
    whole_host: bool

    def __str__(self) -> str:
        return self.host.name if self.whole_host else ",".join(device.name for device in self.devices)


def find(text: str) -> Target:
    parts = [part.strip().partition("/") for part in text.lower().split(",")]
    if not text.isprintable() or not all(host for host, _, _ in parts):
        raise Invalid(f"{quoted(text)} names nothing. Give a host, such as atlas, or a device: atlas/gpu0.")
    if len({host for host, _, _ in parts}) > 1:
        raise Invalid("These are on several hosts. Name one host, or devices of one host, at a time.")
    host = _host(parts[0][0])
    devices = {device.label: device for device in host.devices.order_by("kind", "number")}
    if not any(slash for _, slash, _ in parts):
        return Target(host, tuple(devices.values()), whole_host=True)
    labels = dict.fromkeys(label for _, _, label in parts)
    for label in labels:
        if label not in devices:
            raise NotFound(f"{host} has no device {quoted(label)}. It has {listing(devices) or 'none yet'}.")
    return Target(host, tuple(devices[label] for label in labels), whole_host=False)


def _host(name: str) -> Host:
    if host := Host.objects.filter(name__iexact=name).first():
        return host
    names = list(Host.objects.order_by("name").values_list("name", flat=True)[: MOST_LISTED + 1])
    if len(names) > MOST_LISTED:
        names[-1] = "others"
    raise NotFound(f"There is no host {quoted(name)}. The lab has {listing(names) or 'no hosts yet'}.")
