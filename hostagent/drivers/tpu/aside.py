"""Clears a path in a folder that everybody can write to."""

import secrets
import stat
from pathlib import Path

_KINDS = {stat.S_IFLNK: "symlink", stat.S_IFDIR: "directory", stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}


def kind_of(mode: int) -> str:
    return _KINDS.get(stat.S_IFMT(mode), "file")


def move_aside(path: Path) -> Path:
    """Renaming follows no link and loses nothing. The name is random, so nobody can block it in advance."""
    return path.rename(path.with_name(f"{path.name}.moved-{secrets.token_hex(4)}"))
