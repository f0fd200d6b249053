"""Works out which reservation a command means."""

import os
from argparse import ArgumentParser, ArgumentTypeError

from labctl.connect import client
from labctl.errors import Failure, Usage
from labctl.show import describe


def identifier(text: str) -> int:
    digits = text.strip().removeprefix("#")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 16):
        raise ArgumentTypeError(f"{text!r} is not an ID, which is a number such as 17")
    return int(digits)


def add_id(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", type=identifier, metavar="ID", help="may be left out if you have one reservation"
    )


def path(given: int | None, *, or_latest: bool = False) -> str:
    return f"reservations/{reservation(given, or_latest=or_latest)}/"


def reservation(given: int | None, *, or_latest: bool = False) -> int:
    """The ID given, that of the session that this runs in, or that of the caller's only reservation."""
    if given is not None:
        return given
    api = client.connect()
    mine = api.all("reservations/", user="me", state="open")
    if os.environ.get("LABCTL_SESSION"):
        mine = [each for each in mine if str(each["id"]) == os.environ.get("LABCTL_RESERVATION")] or mine
    if not mine and or_latest:
        mine = api.get("reservations/", user="me", limit=1)["results"]
    if not mine:
        raise Failure("You have no reservation. Book one with `labctl reserve`.", code="no_reservation")
    if len(mine) > 1:
        failure = Usage(f"You have {len(mine)} reservations, so give the ID of one.", code="ambiguous")
        failure.hints += [f"  {describe.summary(each)}" for each in mine[:-11:-1]]
        raise failure
    return int(mine[0]["id"])
