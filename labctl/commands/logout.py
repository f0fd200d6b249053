"""`labctl logout`."""

from argparse import ArgumentParser, Namespace

from labctl.connect import credentials
from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    parser.description = "Forget the stored token. It stays valid until `labctl token revoke`."
    examples(parser, "labctl logout")


def main(args: Namespace) -> int:
    forgotten = credentials.forget()
    return output.result(
        args.json, {"forgotten": forgotten}, "Logged out." if forgotten else "You were not logged in."
    )
