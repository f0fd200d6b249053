"""Shows what the server has had to tell the user since their last prompt or command."""

from __future__ import annotations

import os

from labctl.connect import agent
from labctl.errors import Failure
from labctl.show import output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labctl.connect.client import Client


def show_local() -> set[str]:
    """Show the notices that the agent has left on this host, and give their IDs."""
    path = os.path.join(os.path.dirname(agent.socket_path()), "users", str(os.getuid()), "notices")
    try:
        with open(path, "rb") as file:
            lines = [line.partition(" ") for line in file.read().decode(errors="replace").splitlines()]
    except OSError:
        return set()
    for _, _, text in lines:
        output.warn(f"labctl: {text}")
    return {number for number, _, _ in lines}


def show(api: Client | None) -> None:
    """Show this host's notices, and the server's if the command talked to it anyway."""
    shown = show_local()
    try:
        waiting = api.post("me/notices/")["results"] if api else []
    except Failure:
        return  # The command itself is done, and the notices keep.
    for notice in waiting:
        if str(notice["id"]) not in shown:
            output.warn(f"labctl: {notice['text']}")
