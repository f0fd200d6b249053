"""`labctl notify`."""

from argparse import ArgumentParser, Namespace

from labctl.connect import client
from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("address", nargs="?", metavar="ADDRESS", help="leave it out to see the present one")
    choice.add_argument("--reset", action="store_true", help="go back to your account's address")
    examples(parser, "labctl notify maria@example.org", "labctl notify")


def main(args: Namespace) -> int:
    api = client.connect()
    changing = args.reset or args.address is not None
    me = api.patch("me/", {"notify_email": args.address or ""}) if changing else api.get("me/")
    address = me["notify_email"] or me["email"]
    unset = "You get notices at your prompt only. To get them by mail too: labctl notify ADDRESS"
    return output.result(args.json, me, f"Notices go to {address}." if address else unset)
