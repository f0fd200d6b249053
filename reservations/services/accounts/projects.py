"""Projects: groups of people with limits and hosts in common."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime

from django.db import transaction

from labcore.refusals import Busy, Invalid
from labcore.words import quoted
from reservations.models import Host, Project, User
from reservations.services.core import audit, policy
from reservations.services.core.actors import Actor, require_admin
from reservations.services.core.locking import placement_lock

NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)


def add(
    name: str,
    *,
    members: Iterable[str] | None = None,
    hosts: Iterable[str] | None = None,
    limits: Mapping[str, str] | None = None,
    actor: Actor,
    now: datetime,
) -> Project:
    require_admin(actor)
    if not NAME.fullmatch(name):
        raise Invalid(
            f"{quoted(name)} cannot be a project's name. Use up to 64 letters, digits and hyphens.",
            code="bad_name",
        )
    with placement_lock():
        project, made = Project.objects.get_or_create(name=name)
        if not made:
            raise Busy(f"The project {name} exists. Change it, or choose another name.", code="exists")
        audit.record("project.added", actor, project, now=now)
        return change(project, members=members, hosts=hosts, limits=limits, actor=actor, now=now)


def change(
    project: Project,
    *,
    members: Iterable[str] | None = None,
    hosts: Iterable[str] | None = None,
    limits: Mapping[str, str] | None = None,
    actor: Actor,
    now: datetime,
) -> Project:
    """Members and hosts are replaced; no hosts means any. Limits are merged. Existing bookings stand."""
    require_admin(actor)
    told = []
    with transaction.atomic():
        if members is not None:
            people = sorted(set(map(User.named, members)), key=str)
            project.members.set(people)
            told.append(f"members: {', '.join(map(str, people)) or 'none'}")
        if hosts is not None:
            chosen = sorted(set(map(Host.named, hosts)), key=str)
            project.hosts.set(chosen)
            told.append(f"hosts: {', '.join(map(str, chosen)) or 'any'}")
        if limits is not None:
            project.limits = policy.clean_limits({**project.limits, **limits})
            project.save(update_fields=["limits"])
            told += [f"{key}={value}" for key, value in limits.items()]
        if told:
            audit.record("project.changed", actor, project, "; ".join(told), now=now)
    return project


def remove(project: Project, *, actor: Actor, now: datetime) -> None:
    """Its reservations stand, with no project."""
    require_admin(actor)
    with placement_lock():
        audit.record("project.removed", actor, project, now=now)
        Project.objects.filter(pk=project.pk).delete()
