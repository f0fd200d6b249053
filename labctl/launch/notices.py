"""Shows what the server has had to tell the user since their last prompt or command."""

import os
import sys

from labctl.connect import agent
from labctl.errors import Failure
from labctl.show import output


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


def show() -> None:
    """Show this host's notices, and the server's if the command talked to it anyway."""
    shown = show_local()
    if "labctl.connect.client" not in sys.modules:
        return
    from labctl.connect import client

    if not client.connect.cache_info().currsize:
        return
    try:
        waiting = client.connect().post("me/notices/")["results"]
    except Failure:
        return  # The command itself is done, and the notices keep.
    for notice in waiting:
        if str(notice["id"]) not in shown:
            output.warn(f"labctl: {notice['text']}")
