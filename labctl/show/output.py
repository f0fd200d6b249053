"""Printing. Text from the server may hold other people's words, so no escape reaches the terminal."""

import sys


def safe(text: object) -> str:
    """One line of plain text."""
    line = str(text)
    if line.isprintable():
        return line
    from labcore.text import plain  # It imports `re`, which `labctl run` otherwise does without.

    return plain(line)


def say(*lines: str) -> None:
    """Print the command's result on standard output."""
    print(*map(safe, lines), sep="\n", flush=True)


def warn(*lines: str) -> None:
    """Print on standard error: progress, notices and errors."""
    if sys.stderr is not None:  # With the descriptor closed, print() would fall back to standard output.
        print(*map(safe, lines), sep="\n", file=sys.stderr, flush=True)


def emit(value: object) -> None:
    """Print the one JSON value that `--json` promises."""
    import json

    print(json.dumps(value, indent=2), flush=True)


def result(as_json: bool, value: object, *lines: str) -> int:
    """Print a command's result in the form asked for, and give the exit status of success."""
    if as_json:
        emit(value)
    else:
        say(*lines)
    return 0
