"""Works out whose a process is."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hostagent.config import Config
from hostagent.linux import processes
from hostagent.linux.accounts import Account, Accounts
from hostagent.linux.clock import Clock
from hostagent.linux.processes import Stat
from hostagent.rules.observation import GrantRecord, Occupant
from hostagent.state.store import Session
from labcore.protocol import ProcessInfo

NAME_LENGTH = 15  # The kernel keeps this much of a program's name.
RESIDENT_USERS = ("gdm", "Debian-gdm", "lightdm", "sddm", "nvidia-persistenced", "nvidia-dcgm")
RESIDENT_PROGRAMS = (
    *("X", "Xorg", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland", "plasmashell", "mutter", "sway"),
    *("nvidia-persistenced", "nvidia-powerd", "nv-fabricmanager", "nv-hostengine", "dcgm-exporter"),
    *("nvidia-cuda-mps-server", "nvidia-cuda-mps-control"),  # The driver lists an MPS server's clients too.
)
MONITORS = ("nvidia-smi", "nvtop", "nvitop", "gpustat", "btop", "glances", "netdata", "telegraf")


@dataclass(frozen=True)
class _Facts:
    """What does not change while a process keeps its name and its uid."""

    command: str
    container: str
    login_uid: int | None
    session: str
    reservation_id: int
    session_user: str
    resident: bool


class Owners:
    def __init__(
        self, config: Config, accounts: Accounts, clock: Clock, session_of: Callable[[Stat], Session | None]
    ) -> None:
        self._accounts, self._clock, self._session_of = accounts, clock, session_of
        self._resident_users = {*RESIDENT_USERS, *config.residents}
        self._configured = {name[:NAME_LENGTH] for name in config.residents}
        self._built_in = {name[:NAME_LENGTH] for name in RESIDENT_PROGRAMS}
        self._monitors = {name[:NAME_LENGTH] for name in (*MONITORS, *config.monitors)}
        self._own_container = processes.container(os.getpid())
        self._facts: dict[tuple[int, int, int, str], _Facts] = {}
        self._earlier_facts = self._facts

    def begin_look(self) -> None:
        """Forget the processes that the last look did not ask about."""
        self._earlier_facts, self._facts = self._facts, {}

    def is_monitor(self, process: Stat) -> bool:
        return process.name in self._monitors or os.getpid() in (process.pid, process.parent)

    def occupant(
        self,
        process: Stat,
        last_grant: GrantRecord | None,
        how: Literal["device", "lock", "hidden", "command"],
        memory_mb: int | None = None,
    ) -> Occupant | None:
        """None if it has just gone."""
        uids = processes.uids(process.pid)
        if uids is None:
            return None
        uid, started = uids[0], self._clock.at_ticks(process.start_ticks)
        key = (process.pid, process.start_ticks, uid, process.name)
        facts = self._facts.get(key) or self._earlier_facts.get(key) or self._gather(process, uid)
        self._facts[key] = facts
        holder = self._accounts.named(last_grant.user) if last_grant and last_grant.covers(started) else None
        owner = self._accounts.with_uid(uid) if facts.resident else self._owner(uid, facts, holder)
        info = ProcessInfo(
            pid=process.pid,
            started=started,
            user=owner.name if owner else "",
            command=facts.command,
            container=facts.container,
            sudo=uid == 0 and not facts.container and owner is not None and owner.uid != 0,
            resident=facts.resident,
            memory_mb=memory_mb,
        )
        owner_uid = owner.uid if owner else None
        return Occupant(
            info, process.start_ticks, owner_uid, how, facts.session, facts.reservation_id, process.parent
        )

    def _owner(self, uid: int, facts: _Facts, holder: Account | None) -> Account | None:
        own = self._accounts.with_uid(uid) if uid else None
        if own and not facts.container:
            return own
        if uid and not own and (parent := self._accounts.owner_of_subordinate(uid)):
            return parent
        if uid and not facts.container:
            return None  # The look-up failed.
        # Root's, or in a container, where the uid is the image's choice and may be a stranger's on this host.
        if facts.login_uid:
            return self._accounts.with_uid(facts.login_uid)
        if facts.session_user:
            return self._accounts.named(facts.session_user)
        if holder:
            return holder
        if facts.login_uid == 0 and not facts.container:
            return self._accounts.with_uid(0)
        return own if own and not self._accounts.is_system(uid) else None

    def _gather(self, process: Stat, uid: int) -> _Facts:
        session = self._session_of(process)
        marks = processes.session_marks(process.pid)
        if not marks[0] and session:
            marks = session.uuid, session.reservation_id
        container = processes.container(process.pid)
        return _Facts(
            command=processes.command(process.pid) or process.name,
            container="" if container == self._own_container else container,
            login_uid=processes.login_uid(process.pid),
            session=marks[0],
            reservation_id=marks[1],
            session_user=session.user if session else "",
            resident=self._is_resident(process, uid),
        )

    def _is_resident(self, process: Stat, uid: int) -> bool:
        account = self._accounts.with_uid(uid)
        if process.name in self._configured or (account and account.name in self._resident_users):
            return True
        if process.name not in self._built_in:
            return False
        return self._accounts.is_system(uid) or processes.runs_installed_program(process)
