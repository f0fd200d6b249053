"""`labctl cleanup`."""

from argparse import ArgumentParser, Namespace

from labctl.commands import _orders
from labctl.connect import client
from labctl.errors import Usage
from labctl.parser import examples


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="DEVICE|HOST", help="by default, this host")
    parser.description = "End all of your own processes on your devices. The reservation stays yours."
    examples(parser, "labctl cleanup", "labctl cleanup atlas/gpu2")


def main(args: Namespace) -> int:
    api = client.connect()
    target = client.this_host().get("host") if args.target is None else args.target
    if not target and api.login:
        raise Usage("Name the host or device, as in: labctl cleanup atlas")
    return _orders.follow(api.post("cleanup/", {"target": target}), as_json=args.json)
