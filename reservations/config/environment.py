"""The server's settings: one table, read from the variables and then from labctl.env."""

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit
from zoneinfo import ZoneInfo

from django.core.exceptions import ImproperlyConfigured
from dotenv.parser import parse_stream

Reader = Callable[[str], Any]  # Raises ValueError, with words that follow "NAME must be".


def _url(example: str, *schemes: str, then: Reader = str) -> Reader:
    def read(text: str) -> Any:
        try:
            if text and _split(text).scheme not in schemes:
                raise ValueError
            return text and then(text)
        except ValueError:  # Its own words may quote a password.
            raise ValueError(f"a URL such as {example}. In a password, write / as %2F and ? as %3F") from None

    return read


def _split(text: str) -> SplitResult:
    """A # or a bracket in a password is part of it."""
    return urlsplit(re.sub(r"(?<=://)[^/?]*(?=@)", lambda found: quote(found[0], safe="%:"), text, count=1))


def _database(text: str) -> dict[str, Any]:
    """As an entry of Django's DATABASES."""
    url = _split(text)
    name = unquote(url.path[1:])
    if url.scheme == "sqlite":
        if not name:
            raise ValueError
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": name}
    folder, _, name = name.rpartition("/")  # A socket's folder may come before the database's name.
    servers = [urlsplit(f"//{server}") for server in url.netloc.rpartition("@")[2].split(",")]
    return {
        "ENGINE": "reservations.config.postgres",
        "NAME": name,
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": folder or ",".join(unquote(server.hostname or "") for server in servers),
        "PORT": ",".join(str(server.port or "") for server in servers),
        "OPTIONS": dict(parse_qsl(url.query)),
    }


def _mail_server(text: str) -> dict[str, Any]:
    """As Django's settings."""
    url = _split(text)
    options = {name.upper() for name, value in parse_qsl(url.query) if value != "0"}
    return {
        "EMAIL_HOST": url.hostname,
        "EMAIL_PORT": url.port,
        "EMAIL_HOST_USER": unquote(url.username or ""),
        "EMAIL_HOST_PASSWORD": unquote(url.password or ""),
        "EMAIL_USE_TLS": url.scheme in ("smtp+tls", "smtps") or "EMAIL_USE_TLS" in options,
        "EMAIL_USE_SSL": url.scheme == "smtp+ssl" or "EMAIL_USE_SSL" in options,
    }


def _number(least: int) -> Reader:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"a whole number of at least {least}")
        return int(text)

    return read


def _switch(text: str) -> bool:
    return text.lower() in ("true", "on", "yes", "y", "ok", "1")


def _with_commas(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _zone(text: str) -> str:
    try:
        return ZoneInfo(text).key
    except (KeyError, ValueError, OSError):
        raise ValueError("the name of a zone, such as Europe/Berlin") from None


# Each one's default, and how it is read. Its name begins with LABCTL_, and docs/settings.md describes it.
SETTINGS: dict[str, tuple[str, Reader]] = {
    "ALLOWED_HOSTS": ("", _with_commas),
    "API_RATE": ("100", _number(0)),
    "APPRISE_URLS": ("", str.split),
    "DATABASE_CONNECTIONS": ("16", _number(1)),
    "DATABASE_URL": (
        "",
        _url("postgres://USER@HOST/NAME", "postgres", "postgresql", "sqlite", then=_database),
    ),
    "EMAIL_URL": (
        "",
        _url("smtp://localhost:25", "smtp", "smtps", "smtp+tls", "smtp+ssl", then=_mail_server),
    ),
    "LOG_LEVEL": ("WARNING", str.upper),
    "MAIL_DOMAIN": ("", str),
    "MAIL_FROM": ("", str),
    "OFFLINE_SECONDS": ("60", _number(1)),
    "OIDC_CLIENT_ID": ("", str),
    "OIDC_CLIENT_SECRET": ("", str),
    "OIDC_ISSUER": ("", str),
    "OIDC_SIGN_UP": ("true", _switch),
    "PUBLIC_URL": ("", _url("https://labctl.example.org", "http", "https")),
    "REDIS_URL": ("", _url("redis://localhost:6379/0", "redis", "rediss")),
    "SECRET_KEY": ("", str),
    "TIME_ZONE": ("UTC", _zone),
    "TRUSTED_PROXIES": ("127.0.0.1,::1", str),
}
PREFIX = "LABCTL_"


def read(file: Path) -> dict[str, Any]:
    """Every setting's value. A variable wins over the file."""
    typed, values = _lines(file) | dict(os.environ), {}
    for name, (default, reader) in SETTINGS.items():
        try:
            values[name] = reader(typed.get(PREFIX + name, default).strip() or _if_empty(name, default))
        except ValueError as error:
            raise ImproperlyConfigured(f"{PREFIX}{name} must be {error}.") from None
    return values


def _if_empty(name: str, default: str) -> str:
    """Emptying one of these takes trust away, so its default must not come back."""
    return "" if name in ("OIDC_SIGN_UP", "TRUSTED_PROXIES") else default


def _lines(path: Path) -> dict[str, str]:
    """A mistyped name is an error: it would silently mean SQLite."""
    if not path.exists():
        return {}
    names, found = [PREFIX + name for name in SETTINGS], {}
    with path.open(encoding="utf-8-sig") as file:
        for line in (line for line in parse_stream(file) if line.error or line.key):
            if line.key is None or line.value is None:
                raise ImproperlyConfigured(f"Near line {line.original.line} of {path}: write NAME=VALUE.")
            if line.key not in names:
                [closest] = difflib.get_close_matches(line.key.upper(), names, n=1, cutoff=0)
                raise ImproperlyConfigured(f"{path} cannot set {line.key!r}. Did you mean {closest}?")
            found[line.key] = line.value
    return found
