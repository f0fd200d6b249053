"""Carries hints to Redis on a thread of its own, so that no request waits on Redis or fails with it.

A hint may be lost: the sweep and the polls' own check of the database make up for it within seconds.
"""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

MOST_WAITING = 1000
STALE_SECONDS = 2  # By then the sweep has done what the hint asks for.
EXIT_SECONDS = 1

_errands: queue.Queue[tuple[float, Callable[[], object]]] = queue.Queue(MOST_WAITING)
_starting = threading.Lock()
_thread: threading.Thread | None = None


def send(errand: Callable[[], object]) -> None:
    global _thread
    with _starting:
        if _thread is None or not _thread.is_alive():
            _thread = threading.Thread(target=_deliver, name="courier", daemon=True)
            _thread.start()
    try:
        _errands.put_nowait((time.monotonic(), errand))
    except queue.Full:
        return


def _deliver() -> None:
    failing = False
    while True:
        queued, errand = _errands.get()
        if time.monotonic() - queued > STALE_SECONDS:
            continue
        try:
            errand()
        except Exception as error:
            if not failing:
                log.warning("Redis does not answer (%s). Changes reach hosts a little later.", error)
            failing = True
        else:
            failing = False


@atexit.register
def _finish() -> None:
    """Give the hints of a short-lived command a moment to leave."""
    if _thread:
        done = threading.Event()
        send(done.set)
        done.wait(EXIT_SECONDS)
