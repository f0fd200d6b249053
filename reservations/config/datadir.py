"""Where the server keeps its files."""

import os
import secrets
import tempfile
from pathlib import Path

RECORD = Path("/etc/labctl/server-data-dir")  # Written by `labctl-server setup`.


def user_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / name


def data_dir() -> Path:
    if chosen := os.environ.get("LABCTL_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    if RECORD.exists():
        return Path(RECORD.read_text().strip())
    return user_folder("labctl")


def ensure_secret_key(folder: Path) -> None:
    """Make the folder and its key. Of several processes that start together, one key wins."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (folder / "secret-key").exists():
        return
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
        draft.write(secrets.token_urlsafe(50))
        draft.flush()
        try:
            os.link(draft.name, folder / "secret-key")
        except FileExistsError:
            return


def secret_key(folder: Path) -> str:
    """The generated key. Tools that only load the settings, such as a type checker, get a passing one."""
    try:
        return (folder / "secret-key").read_text().strip()
    except FileNotFoundError:
        return secrets.token_urlsafe(50)


def last_url(folder: Path) -> str:
    """Where the server last listened, so that other commands and workers print links that work."""
    try:
        return (folder / "url").read_text().strip()
    except FileNotFoundError:
        return "http://127.0.0.1:8000"
