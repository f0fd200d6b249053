"""`labctl keep`."""

from argparse import ArgumentParser, Namespace

from labctl.commands import _choose
from labctl.connect import client
from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    _choose.add_id(parser)
    examples(parser, "labctl keep 17")


def main(args: Namespace) -> int:
    kept = client.connect().post(_choose.path(args.id) + "keep/")
    return output.result(
        args.json, kept, f"Reservation {kept['id']} no longer counts as idle. It ends at {kept['end_text']}."
    )
