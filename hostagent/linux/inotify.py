"""Watches paths through inotify, following each path when its file is replaced."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ATTRIB, CLOSE, OPEN = 0x4, 0x18, 0x20
RENAMED_MADE_OR_REMOVED = 0x3C0
OVERFLOW = 0x4000
DONT_FOLLOW, MASK_ADD = 0x2000000, 0x20000000
REPLACED = OVERFLOW  # Given to a callback when events may have been missed.
EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class _Watch:
    mask: int
    callback: Callable[[int], None]
    folder_mask: int
    file: int = -1
    folder: int = -1


class Watcher:
    def __init__(self) -> None:
        self.descriptor = int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        if self.descriptor < 0:
            reason = os.strerror(ctypes.get_errno())
            raise OSError(ctypes.get_errno(), f"{reason}: raise fs.inotify.max_user_instances")
        self._watches: dict[Path, _Watch] = {}

    def watch(self, path: Path, mask: int, callback: Callable[[int], None], *, folder_mask: int) -> None:
        """`folder_mask` is what to watch for in its folder; RENAMED_MADE_OR_REMOVED follows the path."""
        watch = self._watches.setdefault(path, _Watch(mask, callback, folder_mask))
        watch.callback = callback
        self._attach(path, watch)

    def forget(self, path: Path) -> None:
        if watch := self._watches.pop(path, None):
            self._release(watch.file)

    def is_watching(self, path: Path) -> bool:
        return path in self._watches and self._watches[path].file >= 0

    def _attach(self, path: Path, watch: _Watch) -> None:
        if watch.folder_mask:
            watch.folder = self._add(path.parent, watch.folder_mask)
        former, watch.file = watch.file, self._add(path, watch.mask | DONT_FOLLOW)
        if former != watch.file:
            self._release(former)

    def _add(self, path: Path, mask: int) -> int:
        return int(_libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask | MASK_ADD))

    def _release(self, number: int) -> None:
        if number >= 0 and not any(number in (w.file, w.folder) for w in self._watches.values()):
            _libc.inotify_rm_watch(self.descriptor, number)

    def _events(self) -> Iterator[tuple[int, int, str]]:
        try:
            data = os.read(self.descriptor, 1 << 19)  # The whole queue, and no more however fast it refills.
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            number, mask, _, length = EVENT.unpack_from(data, offset)
            offset += EVENT.size + length
            yield number, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def drain(self) -> None:
        for number, mask, name in self._events():
            if name and not mask & RENAMED_MADE_OR_REMOVED:
                continue
            for path, watch in list(self._watches.items()):
                if mask & OVERFLOW or (number == watch.folder and name == path.name):
                    self._attach(path, watch)
                    watch.callback(REPLACED)
                elif number == watch.file and not name and mask & watch.mask:
                    watch.callback(mask)
