"""Sets aside a device that will not clear, and brings it back once it has."""

import logging
from collections.abc import Collection, Mapping

from hostagent.enforce.terminator import Target
from hostagent.rules.observation import SeenDevice
from hostagent.state.host import Host
from hostagent.state.store import Quarantine

SHORTEST_PATIENCE_SECONDS = 5

log = logging.getLogger(__name__)


class Quarantines:
    def __init__(self, host: Host) -> None:
        self._host = host
        # A large job takes a while to give its memory back, even after SIGKILL.
        self.patience = max(SHORTEST_PATIENCE_SECONDS, min(host.config.grace, 30))
        self._draining_since: dict[str, float] = {}

    def review(
        self, targets: Mapping[tuple[int, int], Target], draining: Collection[str], now: float
    ) -> None:
        """`now` is an uptime, as the targets' deadlines are."""
        quarantines = self._host.memory.quarantines
        self._draining_since = {key: self._draining_since.get(key, now) for key in draining}
        for key, seen in self._host.seen.items():
            if key in quarantines:
                if not seen.lingering and seen.occupants is not None and not self.survivors(seen):
                    log.info("%s is clear again", self._host.names([key]))
                    del quarantines[key]
            elif found := self._stuck(seen, targets, now):
                log.warning("%s is quarantined: %s", self._host.names([key]), found.reason)
                quarantines[key] = found

    def survivors(self, seen: SeenDevice) -> list[int]:
        quarantine = self._host.memory.quarantines.get(seen.key)
        return [o.info.pid for o in seen.occupants or () if quarantine and o.info.pid in quarantine.survivors]

    def _stuck(
        self, seen: SeenDevice, targets: Mapping[tuple[int, int], Target], now: float
    ) -> Quarantine | None:
        since = self._host.clock.now()
        doomed = [targets[o.identity] for o in seen.occupants or () if o.identity in targets]
        if pids := [t.occupant.info.pid for t in doomed if now >= t.kill_at + self.patience]:
            return Quarantine(f"process {pids[0]} is still there after SIGKILL", since, tuple(pids))
        if doomed:
            self._draining_since.pop(seen.key, None)
        elif now - self._draining_since.get(seen.key, now) >= self.patience:
            reason = f"{seen.reading.memory_used_mb} MB of its memory stays in use, with no process to end"
            return Quarantine(reason, since)
        return None
