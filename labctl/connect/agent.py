"""Talks to this host's agent. labcore/local_protocol.py describes the messages."""

from __future__ import annotations

import _socket  # `socket` adds only enums and selectors, at a cost that shows in `labctl run`.
import os

from labcore.versions import PROTOCOL
from labctl.connect import wire
from labctl.errors import Failure, Unreachable, from_answer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

DEFAULT_SOCKET = "/run/labctl/agent.sock"
ANSWER_SECONDS = 45  # Longer than the agent waits for the server.
LONGEST_SOCKET_PATH = 100


class NoAgent(Unreachable):
    """Nothing listens on the socket."""

    code = "no_agent"


def socket_path() -> str:
    return os.environ.get("LABCTL_SOCKET") or DEFAULT_SOCKET


def is_managed() -> bool:
    """Whether an agent has run here since boot. Its folder stays while it restarts."""
    try:
        os.stat(socket_path())
    except PermissionError:
        return True  # Connecting then names that cause.
    except OSError:
        return os.path.isdir(os.path.join(os.path.dirname(socket_path()), "users"))
    return True


def converse(
    message: Mapping[str, object], timeout: float | None = ANSWER_SECONDS
) -> Iterator[dict[str, Any]]:
    """Send one message, and yield each line of the answer. The agent's hanging up is Unreachable."""
    connection = _connect()
    try:
        connection.settimeout(timeout)
        try:
            connection.sendall(wire.dumps({**message, "version": PROTOCOL}).encode() + b"\n")
        except (BrokenPipeError, ConnectionResetError):
            connection.settimeout(1)  # The agent may have said why before it hung up.
        pending = b""
        while received := connection.recv(1 << 18):
            *lines, pending = (pending + received).split(b"\n")
            yield from map(_answer, lines)
        raise Unreachable("This host's agent hung up. It may be restarting: try again in a moment.")
    except OSError as error:
        raise Unreachable(
            f"This host's agent did not answer ({error}). Try again, or tell an admin."
        ) from None
    finally:
        connection.close()


def ask(message: Mapping[str, object], timeout: float = ANSWER_SECONDS) -> dict[str, Any]:
    return next(converse(message, timeout))


def hello() -> dict[str, Any]:
    return ask({"op": "hello"}, 10)


def state() -> dict[str, Any]:
    return ask({"op": "state"})


def _connect() -> _socket.socket:
    path = socket_path()
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH or not hasattr(os, "O_PATH"):
            connection.connect(path)
        else:
            descriptor = os.open(path, os.O_PATH)
            try:
                connection.connect(f"/proc/self/fd/{descriptor}")
            finally:
                os.close(descriptor)
    except OSError as error:
        connection.close()
        advice = (
            "Ask an admin to start it: systemctl start labctl-agent"
            if is_managed()
            else "Run this on one of the lab's hosts: `labctl status` lists them."
        )
        raise NoAgent(f"No labctl agent answers at {path} ({error.strerror or error}). {advice}") from None
    return connection


def _answer(line: bytes) -> dict[str, Any]:
    try:
        answer = wire.loads(line)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise Failure(f"What listens at {socket_path()} is not a labctl agent. Check LABCTL_SOCKET.")
    if "error" in answer:
        raise from_answer(answer["error"].get("status", 500), answer["error"])
    return answer
