"""Ends processes: SIGTERM, then SIGKILL once the grace is over."""

import logging
import math
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hostagent.linux import processes
from hostagent.linux.poller import Poller
from hostagent.rules.observation import Occupant
from hostagent.rules.plan import End
from labcore.words import owner_text

log = logging.getLogger(__name__)


@dataclass
class Target:
    occupant: Occupant
    kill_at: float  # An uptime: setting the server's clock must not shorten or stretch a grace.
    killed: bool = False


class Terminator:
    def __init__(self, grace_seconds: float, poller: Poller, gone: Callable[[], None]) -> None:
        self._grace, self._poller, self._gone = grace_seconds, poller, gone
        self.targets: dict[tuple[int, int], Target] = {}
        self._kill_at: dict[tuple[str, int | None], float] = {}
        self._pidfds: dict[tuple[int, int], int] = {}

    def carry_out(self, endings: Sequence[End], now: float) -> list[Occupant]:
        """Bring the signals into line with the latest plan. Returns those that have just had their first."""
        doomed = {o.identity: (o, (end.subject, o.uid)) for end in endings for o in end.occupants}
        # One deadline for all that a cause finds of one user's, or forking would put it off for ever.
        self._kill_at = {cause: self._kill_at.get(cause, now + self._grace) for _, cause in doomed.values()}
        for identity in self.targets.keys() - doomed.keys():
            self._stop_watching(identity)
            del self.targets[identity]
        fresh = []
        for identity, (occupant, cause) in doomed.items():
            if identity not in self.targets:
                self.targets[identity] = Target(occupant, self._kill_at[cause])
                self._watch(identity)
                if self._send(occupant, signal.SIGTERM):
                    processes.send_signal(*identity, signal.SIGCONT)  # A stopped process cannot act on it.
                    fresh.append(occupant)
            target = self.targets[identity]
            if now >= target.kill_at and not target.killed:
                target.killed = True
                self._send(occupant, signal.SIGKILL)
        return fresh

    def next_kill(self) -> float:
        return min((t.kill_at for t in self.targets.values() if not t.killed), default=math.inf)

    def _send(self, occupant: Occupant, number: signal.Signals) -> bool:
        info = occupant.info
        log.info("%s to process %d (%s: %.60s)", number.name, info.pid, owner_text(info.user), info.command)
        return processes.send_signal(*occupant.identity, number)

    def _watch(self, identity: tuple[int, int]) -> None:
        def exited() -> None:
            self._stop_watching(identity)
            self._gone()

        if (pidfd := processes.open_pidfd(*identity)) is None:
            self._gone()
        else:
            self._pidfds[identity] = pidfd
            self._poller.add(pidfd, exited)

    def _stop_watching(self, identity: tuple[int, int]) -> None:
        if (pidfd := self._pidfds.pop(identity, None)) is not None:
            self._poller.remove(pidfd)
            os.close(pidfd)
