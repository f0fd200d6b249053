"""Rows for tests that run in this process. Hosts made here have no agent."""

from datetime import UTC, datetime

from reservations.models import Device, Host, User
from reservations.services.core import wake
from reservations.services.core.actors import Actor
from reservations.services.core.locking import placement_lock
from reservations.services.core.secrets import digest
from reservations.services.notify import notices

NOW = datetime(2027, 3, 1, 9, tzinfo=UTC)  # A Monday.
A100 = "NVIDIA A100-SXM4-80GB"


def make_user(name, admin=False, **fields):
    defaults = {"unix_name": name, "email": f"{name}@lab.test", "is_staff": admin}
    return User.objects.create(username=name, **defaults | fields)


def make_actor(name, admin=False, **fields):
    return Actor(make_user(name, admin, **fields))


def host_token(name):
    return f"lch_{name}"


def make_host(name, count=4, kind="gpu", model=None, now=NOW, **fields):
    """An online host that enforces. Its devices are NAME/gpu0 and so on."""
    defaults = {"online": True, "last_seen": now, "mode": "enforce", "gate": "acl", "enforcement": "enforced"}
    host = Host.objects.create(
        name=name, address=name, token_digest=digest(host_token(name)), **defaults | fields
    )
    gpu = kind == "gpu"
    Device.objects.bulk_create(
        Device(
            host=host,
            key=f"GPU-{name}-{number}" if gpu else f"0000:00:{4 + number:02x}.0",
            label=f"{kind}{number}",
            number=number,
            kind=kind,
            model=model or (A100 if gpu else "v4"),
            memory_mb=81920 if gpu else 32768,
            nodes=[f"/dev/nvidia{number}" if gpu else f"/dev/accel{number}"],
            processes=[],
        )
        for number in range(count)
    )
    return host


def device(name):
    host, label = name.split("/")
    return Device.objects.select_related("host").get(host__name=host, label=label)


def tell(*args, **options):
    with placement_lock():
        return notices.tell(*args, **options)


def change_schedule(host):
    with placement_lock():
        wake.hosts_changed([host.pk])
