"""Makes other people's text safe to show."""

import re

LONGEST_PROGRAM = 40
_ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b[ -~]?")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line, with no terminal escape, control character or change of direction."""
    return _CONTROLS.sub(" ", _ESCAPES.sub("", text))


def program_name(command: str) -> str:
    """All that others may see of a command line, which can hold secrets."""
    program = next((word for word in command.split() if not re.match(r"\w+=", word)), "")
    # The quoted value of an assignment may hold spaces, and then the next word is part of it.
    if re.search("['\"]", command.partition(program)[0] if program else ""):
        return "…"
    return program.strip("'\"").rpartition("/")[2][:LONGEST_PROGRAM]
