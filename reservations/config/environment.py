"""Reads the server's settings from variables and from labctl.env, and says what is wrong with them."""

import difflib
import os
from pathlib import Path
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from django.core.exceptions import ImproperlyConfigured
from dotenv.parser import parse_stream

NAMES = [
    "LABCTL_ALLOWED_HOSTS",
    "LABCTL_API_RATE",
    "LABCTL_APPRISE_URLS",
    "LABCTL_DATABASE_CONNECTIONS",
    "LABCTL_DATABASE_URL",
    "LABCTL_EMAIL_URL",
    "LABCTL_LOG_LEVEL",
    "LABCTL_MAIL_DOMAIN",
    "LABCTL_MAIL_FROM",
    "LABCTL_OFFLINE_SECONDS",
    "LABCTL_OIDC_CLIENT_ID",
    "LABCTL_OIDC_CLIENT_SECRET",
    "LABCTL_OIDC_ISSUER",
    "LABCTL_OIDC_SIGN_UP",
    "LABCTL_PUBLIC_URL",
    "LABCTL_REDIS_URL",
    "LABCTL_SECRET_KEY",
    "LABCTL_TIME_ZONE",
    "LABCTL_TRUSTED_PROXIES",
]


def load_file(path: Path) -> None:
    """A variable that is already set wins. A mistyped name is an error: it would silently mean SQLite."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig") as file:
        lines = [line for line in parse_stream(file) if line.error or line.key]
    for line in lines:
        if line.key is None or line.value is None:
            raise ImproperlyConfigured(f"Near line {line.original.line} of {path}: write NAME=VALUE.")
        if line.key not in NAMES:
            [closest] = difflib.get_close_matches(line.key.upper(), NAMES, n=1, cutoff=0)
            raise ImproperlyConfigured(f"{path} cannot set {line.key!r}. Did you mean {closest}?")
    for name, value in {line.key: line.value for line in lines}.items():
        os.environ.setdefault(str(name), str(value))


def url(name: str, example: str, *schemes: str) -> str:
    text = os.environ.get(name, "").strip()
    if text and urlsplit(text).scheme not in schemes:
        raise ImproperlyConfigured(f"{name} must be a URL such as {example}.")
    return text


def number(name: str, default: int, least: int = 1) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise ImproperlyConfigured(f"{name} must be a whole number of at least {least}, such as {default}.")
    return int(text)


def zone(name: str) -> str:
    try:
        return ZoneInfo(os.environ.get(name, "").strip() or "UTC").key
    except (KeyError, ValueError, OSError):
        raise ImproperlyConfigured(f"{name} must name a zone, such as Europe/Berlin.") from None
