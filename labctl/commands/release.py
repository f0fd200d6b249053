"""`labctl release`."""

from argparse import ArgumentParser, Namespace

from labcore.words import plural
from labctl.commands import _choose
from labctl.connect import client
from labctl.connect.client import Json
from labctl.errors import Usage
from labctl.parser import examples
from labctl.show import describe, output


def configure(parser: ArgumentParser) -> None:
    _choose.add_id(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--waiting", action="store_true", help="cancel all of your waits instead")
    which.add_argument("--rest", action="store_true", help="also cancel its later repeats")
    parser.description = "Give devices back, or cancel a booking. Work still running on them is ended."
    examples(
        parser, "labctl release", "labctl release 17", "labctl release --waiting", "labctl release 21 --rest"
    )


def main(args: Namespace) -> int:
    api = client.connect()
    if args.waiting:
        if args.id is not None:
            raise Usage("Give an ID or --waiting, not both.")
        return _cancelled(api.post("reservations/release-waiting/")["results"], "wait", args.json)
    path = _choose.path(args.id)
    if args.rest:
        first = api.get(path)
        if first["series"] is None:
            raise Usage(f"Reservation {first['id']} does not repeat, so leave out --rest.")
        cancelled = api.post(f"series/{first['series']}/cancel/", {"from": first["id"]})["results"]
        return _cancelled(cancelled, "reservation", args.json)
    reservation = api.post(path + "release/")
    return output.result(args.json, reservation, *describe.changed(reservation))


def _cancelled(reservations: list[Json], noun: str, as_json: bool) -> int:
    ids = ", ".join(str(number) for number in sorted(each["id"] for each in reservations))
    text = (
        f"Cancelled {plural(len(reservations), noun)}: {ids}." if ids else f"There was no {noun} to cancel."
    )
    return output.result(as_json, reservations, text)
