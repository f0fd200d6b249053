"""A command line can hold secrets, so only its owner and admins see more than the program's name."""

import re
from collections.abc import Mapping
from typing import Any

from reservations.services.core.actors import Actor

LONGEST_PROGRAM = 40


def command_for(actor: Actor, unix_name: str | None, command: str) -> str:
    """The command of the Unix user `unix_name`, as `actor` may see it."""
    if actor.is_admin or (unix_name and actor.user and actor.user.unix_name == unix_name):
        return command
    program = next((word for word in command.split() if not re.match(r"\w+=", word)), "")
    # The quoted value of an assignment may hold spaces, and then the next word is part of it.
    if re.search("['\"]", command.partition(program)[0] if program else ""):
        return "…"
    return program.strip("'\"").rpartition("/")[2][:LONGEST_PROGRAM]


def process_for(actor: Actor, process: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `protocol.ProcessInfo`, as `actor` may see it."""
    return {**process, "command": command_for(actor, process.get("user"), process.get("command", ""))}
