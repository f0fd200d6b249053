"""What `labctl login` stores: a server's address, a token for it, and its CA."""

import json
import os
from typing import NamedTuple

from labctl.errors import Failure


class Login(NamedTuple):
    url: str
    token: str
    ca: str = ""  # PEM text.
    allow_http: bool = False


def path() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(folder, "labctl", "login.json")


def load() -> Login | None:
    try:
        with open(path(), encoding="utf-8-sig") as file:
            stored = json.load(file)
        url, token, ca = (str(stored["url"]), str(stored["token"]), str(stored.get("ca", "")))
        return Login(url, token, ca, stored.get("allow_http") is True)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None  # Under `su`, HOME may still be another person's.
    except (OSError, ValueError, KeyError, TypeError):
        raise Failure(f"{path()} is damaged. Run `labctl login` again, or `labctl logout`.") from None


def save(login: Login) -> None:
    import tempfile

    try:
        os.makedirs(os.path.dirname(path()), mode=0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path()))  # Readable by its owner alone.
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump(login._asdict(), file, indent=2)
        os.replace(draft, path())
    except OSError as error:
        raise Failure(f"Cannot write {path()} ({error.strerror}). Set LABCTL_TOKEN instead.") from None


def forget() -> bool:
    try:
        os.unlink(path())
    except FileNotFoundError:
        return False
    except OSError as error:
        raise Failure(f"Cannot remove {path()} ({error.strerror}).") from None
    return True


def read_ca(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            return opened.read()
    except OSError as error:
        raise Failure(f"Cannot read the CA certificate {file} ({error.strerror}).") from None
