"""A command line can hold secrets, so only its owner and admins see more than the program's name."""

from collections.abc import Mapping
from typing import Any

from labcore.text import program_name
from reservations.services.core.actors import Actor


def command_for(actor: Actor, unix_name: str | None, command: str) -> str:
    """The command of the Unix user `unix_name`, as `actor` may see it."""
    if actor.is_admin or (unix_name and actor.user and actor.user.unix_name == unix_name):
        return command
    return program_name(command)


def process_for(actor: Actor, process: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `protocol.ProcessInfo`, as `actor` may see it."""
    return {**process, "command": command_for(actor, process.get("user"), process.get("command", ""))}
