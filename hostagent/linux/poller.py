"""Waits for descriptors and for other threads. Every callback runs on the agent's one main thread."""

import collections
import contextlib
import os
import select
from collections.abc import Callable

Callback = Callable[[], object]


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}
        self._posted: collections.deque[Callback] = collections.deque()
        self._bell, self.bell_pull = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.add(self._bell, self._run_posted)

    def add(self, descriptor: int, callback: Callback, *, writable: bool = False) -> None:
        register = self._epoll.modify if descriptor in self._callbacks else self._epoll.register
        register(descriptor, select.EPOLLOUT if writable else select.EPOLLIN)
        self._callbacks[descriptor] = callback

    def remove(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def post(self, callback: Callback) -> None:
        """May be called from any thread."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self.bell_pull, b".")

    def wait(self, seconds: float) -> None:
        # Paired up first: a callback may close a descriptor, and another may be opened with its number.
        ready = [(number, self._callbacks[number]) for number, _ in self._epoll.poll(max(seconds, 0))]
        for descriptor, callback in ready:
            if self._callbacks.get(descriptor) is callback:
                callback()

    def _run_posted(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, 4096)
        try:
            while self._posted:
                self._posted.popleft()()
        finally:
            if self._posted:  # One of them failed. The rest still get their turn.
                self.post(lambda: None)
