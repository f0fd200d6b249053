"""libtpu's log folder. Left to itself it belongs to its first user, and floods the next with errors."""

import contextlib
import os
import stat
from pathlib import Path

from hostagent.drivers.tpu.aside import move_aside
from hostagent.linux.accounts import Account
from labcore.tpu.locks import LOG_FOLDER

SHARED_MODE = 0o1777


class LogFolder:
    def __init__(self, root: Path) -> None:
        self.path = root / LOG_FOLDER

    def works_for_everyone(self) -> bool:
        return _is_folder(self.path, os.geteuid(), SHARED_MODE)

    def own_folder(self, account: Account) -> Path | None:
        folder = self.path / account.name
        return folder if self.works_for_everyone() and _is_folder(folder, account.uid) else None

    def repair(self, holder: Account | None) -> None:
        """Share the folder, and give the holder one inside it. Old logs stay where they are."""
        if not self.works_for_everyone():
            if os.path.lexists(self.path) and not _is_folder(self.path):
                move_aside(self.path)
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(0o700)
            _take(self.path, os.geteuid(), os.getegid(), SHARED_MODE)
        # An agent that is not root cannot give a folder away; the holder then logs to the shared one.
        if holder and os.geteuid() in (0, holder.uid) and not self.own_folder(holder):
            folder = self.path / holder.name
            if os.path.lexists(folder):
                move_aside(folder)
            folder.mkdir(0o700)
            _take(folder, holder.uid, holder.gid, 0o700)


def _is_folder(path: Path, uid: int | None = None, mode: int | None = None) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return (
        stat.S_ISDIR(found.st_mode) and uid in (None, found.st_uid) and mode in (None, found.st_mode & 0o7777)
    )


def _take(path: Path, uid: int, gid: int, mode: int) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchown(descriptor, uid, gid)
        for name in ("system.posix_acl_access", "system.posix_acl_default"):  # Its last owner's.
            with contextlib.suppress(OSError):
                os.removexattr(descriptor, name)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
