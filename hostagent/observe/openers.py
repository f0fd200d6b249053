"""Finds who has a device's nodes open, without reading all of /proc on the way to a grant.

inotify counts each node's opens and closes. The kernel reports a close only when the last copy of a
descriptor goes, so a count of zero means that forked children are gone too. While it is above zero, the
likely processes are tried first, and a sweep of all the others follows in the background, a slice at a time.

A container's copy of a real node is another file, of which inotify says nothing. So a real node is scanned
for before each grant, and swept for while it is granted.
"""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hostagent.linux import inotify, processes
from hostagent.linux.clock import uptime
from labcore.protocol import DeviceInfo

NEWEST_TRIED = 24
SWEEP_AFTER_SECONDS = 2.0
COPIES_SECONDS = 10.0
SLICE_SECONDS = 0.001
NOT_NODES = ("/dev/null", "/dev/pts/", "/dev/shm/", "/dev/tty", "/dev/urandom", "/dev/zero")


def _identity(status: os.stat_result) -> tuple[int, int]:
    """A container has nodes of its own, with the same device numbers."""
    return (-1, status.st_rdev) if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


class NodeFinder:
    """Says which of some nodes a process has open."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._by_name: dict[str, str] = {}
        self._by_identity: dict[tuple[int, int], str] = {}
        for node in nodes:
            real = os.path.realpath(node)
            self._by_name[real] = self._by_name[f"{real} (deleted)"] = node
            with contextlib.suppress(OSError):
                self._by_identity[_identity(Path(node).stat())] = node

    def open_in(self, pid: int) -> set[str]:
        found = set()
        for link, target in processes.descriptors(pid):
            if target in self._by_name:
                found.add(self._by_name[target])
            elif target.startswith("/dev/") and not target.startswith(NOT_NODES):
                with contextlib.suppress(OSError, KeyError):
                    found.add(self._by_identity[_identity(Path(link).stat())])
        return found


@dataclass
class _Node:
    pids: set[int] = field(default_factory=set)
    real: bool = False  # A character device.
    opens: int = 0
    counted: bool = False  # `opens` has been kept since a moment when nobody had the node.
    stirred: bool = False  # Since the last look.
    complete: bool = False  # Nothing has happened since the last scan of every process.

    @property
    def unexplained(self) -> bool:
        return not self.pids and (self.opens > 0 or not self.counted)


class Openers:
    def __init__(self, watcher: inotify.Watcher, changed: Callable[[bool], None]) -> None:
        """`changed` is told whether the change is urgent."""
        self._watcher, self._changed = watcher, changed
        self._nodes: dict[str, _Node] = {}
        self._finder = NodeFinder(())
        self._sweep: Iterator[int] | None = None
        self.sweep_at: float | None = None  # An uptime.

    def track(self, devices: Sequence[DeviceInfo]) -> None:
        names = [node for device in devices for node in device.nodes]
        self._nodes = {name: self._nodes.get(name) or _Node() for name in names}
        self._finder = NodeFinder(names)
        for name in names:
            path, folder_mask = Path(name), inotify.RENAMED_MADE_OR_REMOVED
            self._nodes[name].real = path.is_char_device()
            # inotify merges equal events in a row, which would spoil the count; the folder's own events keep
            # them apart. /dev is too busy for that, and a real node admits one opener anyway.
            if path.parent != Path("/dev"):
                folder_mask |= inotify.OPEN | inotify.CLOSE
            mask = inotify.OPEN | inotify.CLOSE | inotify.ATTRIB
            self._watcher.watch(path, mask, functools.partial(self._note, name), folder_mask=folder_mask)

    def _note(self, name: str, mask: int) -> None:
        if (node := self._nodes.get(name)) and mask != inotify.ATTRIB:
            node.opens += bool(mask & inotify.OPEN) - bool(mask & inotify.CLOSE)
            if mask & inotify.REPLACED:
                self._finder = NodeFinder(self._nodes)
            if mask & inotify.REPLACED or node.opens < 0:
                node.opens, node.counted = 0, False
            node.stirred, node.complete = True, False
            self._sweep_within(SWEEP_AFTER_SECONDS)
        self._changed(not mask & (inotify.OPEN | inotify.CLOSE))

    def pids(self, device: DeviceInfo) -> set[int]:
        return set().union(*(self._nodes[node].pids for node in device.nodes))

    def is_complete(self, device: DeviceInfo) -> bool:
        """False if it may be open in processes that are not known."""
        nodes = (self._nodes[name] for name in device.nodes)
        return all(not node.real and (node.complete or not node.pids) for node in nodes)

    def watch_for_copies(self, device: DeviceInfo) -> None:
        if any(self._nodes[name].real for name in device.nodes):
            self._sweep_within(COPIES_SECONDS)

    def look(self, likely: Collection[int], *, thorough: bool = False) -> None:
        nodes = self._nodes.values()
        self._watcher.drain()
        for name, node in self._nodes.items():
            if not self._watcher.is_watching(Path(name)) and Path(name).exists():
                node.counted = node.complete = False
        self._check({pid for node in nodes for pid in node.pids})
        if any(node.stirred and (node.opens or not node.counted) for node in nodes):
            self._check([*likely, *processes.all_pids()[:NEWEST_TRIED]])
        if self._unexplained():
            time.sleep(0.002)  # An open is announced a moment before its descriptor appears.
            self._check([*likely, *processes.all_pids()[:NEWEST_TRIED]])
        if thorough or self._unexplained():
            self._scan()
        for node in nodes:
            node.stirred = False

    def _unexplained(self) -> bool:
        self._watcher.drain()
        return any(node.unexplained for node in self._nodes.values())

    def _check(self, pids: Iterable[int]) -> None:
        for pid in pids:
            found = self._finder.open_in(pid)
            for name, node in self._nodes.items():
                if name in found:
                    node.pids.add(pid)
                elif pid in node.pids and not _is_letting_go(pid):
                    node.pids.remove(pid)
                    node.stirred, node.complete = True, False  # It may have left children.

    def _scan(self) -> None:
        for node in self._nodes.values():
            node.complete = True
        tried: set[int] = set()
        for _ in range(3):  # Again for those born meanwhile, whose parent may have gone.
            fresh = [pid for pid in processes.all_pids() if pid not in tried]
            self._check(fresh)
            tried.update(fresh)
        self._watcher.drain()
        for node in self._nodes.values():
            if node.complete and not node.pids:
                node.opens, node.counted = 0, True

    def sweep_soon(self) -> None:
        """For when processes are being ended: each of them should have its full grace."""
        self._sweep_within(0.1)

    def _sweep_within(self, seconds: float) -> None:
        self.sweep_at = min(self.sweep_at or float("inf"), uptime() + seconds)

    def sweep_a_slice(self) -> None:
        if self.sweep_at is None or uptime() < self.sweep_at:
            return
        self._sweep = self._sweep or iter(processes.all_pids())
        known = sum(len(node.pids) for node in self._nodes.values())
        until = uptime() + SLICE_SECONDS
        for pid in self._sweep:
            self._check([pid])
            if uptime() > until:
                break
        else:
            self._sweep = self.sweep_at = None
        if known != sum(len(node.pids) for node in self._nodes.values()):
            self._changed(False)


def _is_letting_go(pid: int) -> bool:
    """An exiting process drops its descriptors from view before the kernel closes them."""
    found = processes.stat(pid)
    return found is not None and found.exiting and found.alive
