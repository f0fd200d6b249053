# PYTHON_ARGCOMPLETE_OK
"""The `labctl` command. A command's module is imported only when it is the one asked for."""

from __future__ import annotations

import os
import sys

from labctl.errors import Failure
from labctl.show import output


def main() -> int:
    words = sys.argv[1:]
    try:
        return _dispatch(words)
    except Failure as failure:
        output.warn(*f"labctl: {failure.message}".splitlines(), *failure.hints)
        if "--json" in (words[: words.index("--")] if "--" in words else words) and words[0] != "run":
            output.emit({"code": failure.code, "message": failure.message, **failure.details})
        return failure.status
    except BrokenPipeError:  # As in `labctl status | head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except KeyboardInterrupt:
        import signal

        # Dying of the signal, rather than exiting, also stops the shell loop that ran this.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        return 128 + signal.SIGINT


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["run"]:
        from labctl.commands import run

        if options := run.read_plainly(words[1:]):
            return run.main(options)
    from labctl import parser

    return parser.dispatch(words)
