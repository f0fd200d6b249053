"""`labctl list`."""

from argparse import ArgumentParser, Namespace

from labctl.connect import client
from labctl.parser import examples
from labctl.show import describe, output

ENDED_SHOWN = 50


def configure(parser: ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--all", action="store_true", help="everybody's, not only yours")
    whose.add_argument("--user", metavar="NAME", help="this person's")
    parser.add_argument("--host", metavar="NAME", help="on this host")
    parser.add_argument("--project", metavar="NAME", help="of this project")
    parser.add_argument("--ended", action="store_true", help=f"also the {ENDED_SHOWN} newest that have ended")
    examples(parser, "labctl list", "labctl list --all --host atlas", "labctl list --ended --json")


def main(args: Namespace) -> int:
    api = client.connect()
    query = {"user": None if args.all else args.user or "me", "host": args.host, "project": args.project}
    found = api.all("reservations/", state="open", **query)
    if args.ended:
        found += api.get("reservations/", state="ended", limit=ENDED_SHOWN, **query)["results"]
    found = sorted({each["id"]: each for each in found}.values(), key=lambda each: each["id"])
    if args.json or not found:
        return output.result(args.json, found, "No reservations. `labctl status` shows what is free.")

    from labctl.show import tables

    tables.draw(
        ["ID>", "User", "State", "Devices", "Start", "End", "Note"],
        [
            [
                each["id"],
                "" if query["user"] == "me" else each["user"],
                describe.state(each),
                describe.devices(each),
                ("by " if each["state"] == "waiting" and each["start"] else "") + each["start_text"],
                each["end_text"] + (", renews" if each["renew"] and each["state"] == "active" else ""),
                each["note"],
            ]
            for each in found
        ],
    )
    return 0
