"""How often one caller may call. The count is kept in this process, so that it costs no round trip."""

import math
import threading
import time
from collections.abc import Hashable

from django.conf import settings

from labcore.refusals import Refusal

BURST_SECONDS = 10  # A rested caller may use this many seconds' requests at once.
MOST_CALLERS = 10_000


class RateLimited(Refusal):
    status = 429
    code = "rate_limited"


class Limiter:
    """A leaky bucket for each caller, stored as the time at which it will be empty."""

    def __init__(self) -> None:
        self._empty_at: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def admit(self, caller: Hashable, per_second: float, now: float) -> None:
        with self._lock:
            empty_at = max(now, self._empty_at.get(caller, now)) + 1 / per_second
            if (over := empty_at - now - BURST_SECONDS) > 1e-6:
                raise RateLimited(
                    f"Too many requests: the limit is {per_second * BURST_SECONDS:g} at once, and then "
                    f"{per_second:g} a second. Try again in {math.ceil(over)} s.",
                    retry_after=math.ceil(over),
                )
            if len(self._empty_at) >= MOST_CALLERS:
                self._empty_at = {key: at for key, at in self._empty_at.items() if at > now}
            self._empty_at[caller] = empty_at


limiter = Limiter()


def admit(caller: Hashable) -> None:
    if settings.API_RATE > 0:
        limiter.admit(caller, settings.API_RATE, time.monotonic())
