"""`labctl usage`."""

import math
import sys
from argparse import ArgumentParser, Namespace

from labcore.words import plural
from labctl.connect import client
from labctl.connect.client import Json
from labctl.errors import Usage
from labctl.parser import examples
from labctl.show import output, tables

SHADES = "·░▒▓█"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--by", choices=["user", "project", "host"], default="user")
    parser.add_argument(
        "--from", dest="start", metavar="TIME", help="such as 2027-03-01 (default: 30 days ago)"
    )
    parser.add_argument("--to", dest="end", metavar="TIME", help="(default: now)")
    parser.add_argument("--heat", action="store_true", help="also draw the busy hours of the week")
    parser.add_argument("--csv", action="store_true", help="print CSV that is safe in a spreadsheet")
    examples(parser, "labctl usage", "labctl usage --by project --from 2027-01-01 --csv > usage.csv")


def main(args: Namespace) -> int:
    if args.csv and args.json:
        raise Usage("Give --csv or --json, not both.")
    query = {"by": args.by, "from": args.start, "to": args.end}
    if args.csv:
        sys.stdout.write(client.connect().get("usage/csv/", **query))
        return 0
    usage = client.connect().get("usage/", **query)
    if args.json or not usage["rows"]:
        return output.result(args.json, usage, "Nothing was booked in that time.")
    output.say(f"Device-hours from {usage['from_text']} to {usage['to_text']}", "")
    tables.draw(
        [args.by.title(), "Reservations>", "Booked>", "Used>", "No figures>", "Share used>"],
        map(_row, [*usage["rows"], usage["total"] | {"name": "Total"}]),
    )
    output.say("", _waits(usage["waits"]), *(_heat(usage["heat"]) if args.heat else ()))
    return 0


def _row(row: Json) -> list[object]:
    hours = [row["hours_booked"], row["hours_used"], row["hours_unknown"]]
    measured = row["hours_booked"] - row["hours_unknown"]
    share = f"{min(row['hours_used'] / measured, 1):.0%}" if measured > 0 else tables.UNKNOWN
    return [row["name"], row["reservations"], *(f"{amount:.1f}" for amount in hours), share]


def _waits(waits: Json) -> str:
    if not waits["count"]:
        return "Nothing that started had to wait."
    median, high, longest = (_span(waits[f"{name}_seconds"]) for name in ("median", "p95", "longest"))
    count = plural(waits["count"], "wait")
    return f"{count}: median {median}, 95% within {high}, longest {longest}."


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _heat(heat: list[list[float]]) -> list[str]:
    most = max(map(max, heat))
    rows = [
        f"{day} " + "".join(2 * SHADES[math.ceil(mean / (most or 1) * (len(SHADES) - 1))] for mean in hours)
        for day, hours in zip(("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"), heat, strict=True)
    ]
    scale = "    " + "".join(f"{hour:<6}" for hour in range(0, 24, 3))
    return ["", f"Devices booked by hour of the week ({SHADES[-1]} is up to {most:.1f})", scale, *rows]
