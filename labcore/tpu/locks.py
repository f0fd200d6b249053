"""Finds out who holds a POSIX lock, without taking it. Standard library only: `labctl doctor` uses it too."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

LOCKFILE = "tmp/libtpu_lockfile"
LOG_FOLDER = "tmp/tpu_logs"
OPEN_SAFELY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
DELETED = " (deleted)"
_FLOCK = struct.Struct("hhqqi4x")


def lock_owner(descriptor: int) -> int | None:
    """None if the file is free. Zero or less if it is locked and the kernel names no process."""
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, question))
    return None if kind == fcntl.F_UNLCK else int(pid)


def posix_locks() -> Iterator[tuple[int, int]]:
    """(pid, inode) of each lock held on this host. The device is left out, as overlayfs shows another."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            fields = line.split()
            if fields[1] == "POSIX":  # A waiter's line has "->" here.
                yield int(fields[4]), int(fields[5].rpartition(":")[2])


def only_root_may_share() -> bool:
    """Whether the kernel refuses an O_CREAT open of another user's file in /tmp, whatever its mode."""
    try:
        return Path("/proc/sys/fs/protected_regular").read_text().strip() != "0"
    except OSError:
        return False
