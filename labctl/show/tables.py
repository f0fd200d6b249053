"""Tables for people. Importing rich is slow, so only the commands that draw one import this."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from labctl.show import output

UNKNOWN = "?"  # A figure that is missing. It is never shown as zero.
PIPE_WIDTH = 1000  # So that a row stays on one line for grep.


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else PIPE_WIDTH, highlight=False)


def styled(text: object, style: str = "") -> Text:
    """A cell. As Text, brackets in a person's note are not taken for rich's markup."""
    return Text(output.safe(text), style=style)


def build(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that ends in ">" has its column set to the right. An empty column is left out."""
    cells = [[cell if isinstance(cell, Text) else styled(cell) for cell in row] for row in rows]
    used = [index for index in range(len(headings)) if any(row[index].plain for row in cells)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index in used:
        right = headings[index].endswith(">")
        table.add_column(headings[index].rstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in cells:
        table.add_row(*(row[index] for index in used))
    return table


def draw(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(build(headings, rows))
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n", flush=True)


def result(
    as_json: bool, value: object, headings: Sequence[str], rows: Sequence[Sequence[object]], empty: str
) -> int:
    """Like `output.result`, for a list."""
    if as_json or not rows:
        return output.result(as_json, value, empty)
    draw(headings, rows)
    return 0
