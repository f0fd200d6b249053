"""The server's time, carried forward by CLOCK_BOOTTIME. Setting this host's clock does not move it."""

import time

from hostagent.linux.processes import TICKS_PER_SECOND


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Clock:
    def __init__(self, offset: float | None = None, skew: float = 0.0) -> None:
        """After a reboot there is no `offset`, and the best guess is the wall clock with its last `skew`."""
        self.offset = time.time() + skew - uptime() if offset is None else offset
        self._heard = False

    def now(self) -> float:
        return uptime() + self.offset

    def skew(self) -> float:
        return self.now() - time.time()

    def at_ticks(self, ticks: int) -> float:
        return ticks / TICKS_PER_SECOND + self.offset

    def hear(self, server_now: float, asked: float, answered: float) -> None:
        """The server read its clock between two uptimes. The least offset that fits is never ahead of it."""
        least, most = server_now - answered, server_now - asked
        if not (self._heard and least <= self.offset <= most):
            self.offset = least
        self._heard = True
