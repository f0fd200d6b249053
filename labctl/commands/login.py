"""`labctl login`. The token is never an argument, which other users could read in `ps`."""

import getpass
import os
import sys
from argparse import ArgumentParser, Namespace

from labctl.connect import client, credentials
from labctl.errors import Failure, Usage
from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", metavar="URL", help="by default LABCTL_URL, or this host's server")
    parser.add_argument("--ca", metavar="FILE", help="the certificate of the lab's own CA")
    parser.add_argument("--allow-http", action="store_true", help="send the token over plain HTTP")
    parser.description = (
        "Store a server's address and an API token. The lab's hosts need no login, except for admin work.\n"
        "Get a token from `labctl token create` on one of them, or from your account page."
    )
    examples(
        parser,
        "labctl login https://labctl.example.org",
        "labctl login https://10.0.0.5:8000 --ca ca.pem < token",
    )


def main(args: Namespace) -> int:
    try:
        stored = credentials.load()
    except Failure:
        stored = None  # Logging in is how a damaged file is replaced.
    url = args.url or os.environ.get("LABCTL_URL", "")
    login = client.login_for(url if "://" in url or not url else f"https://{url}", "", stored)
    login = login._replace(
        token=_read_token(login.url),
        ca=credentials.read_ca(args.ca) if args.ca else login.ca,
        allow_http=args.allow_http or login.allow_http,
    )
    me = client.Client(login).get("me/")
    credentials.save(login)
    role = ", an admin" if me["admin"] else ""
    return output.result(
        args.json, me | {"server": login.url}, f"Logged in to {login.url} as {me['name']}{role}."
    )


def _read_token(url: str) -> str:
    try:
        text = getpass.getpass(f"API token for {url}: ") if sys.stdin.isatty() else sys.stdin.read(4096)
    except (EOFError, UnicodeError):
        text = ""
    # The last line, so that `labctl-server add-user NAME | labctl login` works.
    lines = (text.lstrip("\ufeff").strip() or os.environ.get("LABCTL_TOKEN", "")).splitlines()
    if not lines:
        raise Usage("No token was given. Paste one when asked, or pipe it in.")
    return lines[-1].strip()
