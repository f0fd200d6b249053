"""Reads the environment that the agent last wrote for the shell hook, which outlasts the agent."""

import contextlib
import os

from labctl.connect import agent


def read() -> tuple[bool, dict[str, str], list[str]]:
    """Whether the caller held something, the variables to set, and those to unset."""
    folder = os.path.dirname(agent.socket_path())
    for name in (f"users/{os.getuid()}/env", "others"):
        with contextlib.suppress(OSError), open(os.path.join(folder, name), encoding="utf-8") as file:
            lines = [line.rstrip("\n").partition(" ") for line in file]
            variables = dict(text.partition("=")[::2] for verb, _, text in lines if verb == "set")
            return name != "others", variables, [text for verb, _, text in lines if verb == "unset"]
    return False, {}, []
