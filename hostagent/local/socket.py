"""The local socket. Anybody on the host can connect, so everything about a caller is bounded."""

import collections
import contextlib
import json
import os
import re
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any

from hostagent.linux.clock import uptime
from hostagent.state.host import Host
from labcore.local_protocol import LONGEST_REQUEST_BYTES
from labcore.transport import Unreachable

RUN_FOLDER = "run/labctl"
IDLE_SECONDS = 10  # To send a request, and to read an answer.
CALLERS_PER_USER = 64  # Besides waiting runs, which have a bound of their own.
CREDENTIALS = struct.Struct("iII")
FORWARDED_HEADERS = ("labctl-time-zone", "idempotency-key")


class Refused(Exception):
    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.failure = {"error": {**details, "status": status, "code": code, "message": message}}


def field(request: dict[str, Any], name: str, kind: Any, default: object = None) -> Any:
    value = default if request.get(name) is None else request[name]
    if not isinstance(value, kind):
        raise Refused(400, "invalid", f"The request's {name} is missing, or of the wrong type.")
    return value


def forwarded_headers(request: dict[str, Any]) -> dict[str, str]:
    headers = {k: v for k, v in field(request, "headers", dict, {}).items() if k.lower() in FORWARDED_HEADERS}
    if not all(isinstance(value, str) and re.fullmatch(r"[ -~]{0,500}", value) for value in headers.values()):
        raise Refused(400, "invalid", "A header's value must be short, plain text. Check TZ.")
    return headers


def unreachable(error: Unreachable) -> Refused:
    return Refused(503, "server_unreachable", str(error), retry=error.sent)


def agent_error() -> Refused:
    return Refused(500, "agent_error", "This host's agent failed. Tell an admin: its log says why.")


class Caller:
    def __init__(self, server: "LocalServer", connection: socket.socket) -> None:
        self._server, self._connection = server, connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        self.pid, self.uid, _ = CREDENTIALS.unpack(credentials)
        self.connected = uptime()
        self.deadline: float | None = self.connected + IDLE_SECONDS
        self.open = True
        self.parked = False  # A run that is waiting for its turn.
        self._request: bytes | None = b""
        self._outbox = b""
        self._last = False
        connection.setblocking(False)
        server.host.poller.add(connection.fileno(), self.read)

    def read(self) -> None:
        try:
            data = self._connection.recv(LONGEST_REQUEST_BYTES + 1)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or self._request is None:  # A caller has one thing to say.
            self.close()
            return
        line, newline, _ = (self._request + data).partition(b"\n")
        self._request = line
        if len(line) > LONGEST_REQUEST_BYTES:
            self.refuse(Refused(413, "too_large", f"A request may have {LONGEST_REQUEST_BYTES} bytes."))
        elif newline:
            self._request = self.deadline = None
            self._server.answer(self, line)

    def send(self, message: Mapping[str, Any]) -> None:
        if self.open:
            self._outbox += json.dumps(message, default=vars).encode() + b"\n"
            self._flush()

    def finish(self, message: Mapping[str, Any]) -> None:
        self._last = True
        self.send(message)

    def refuse(self, refusal: Refused) -> None:
        self.finish(refusal.failure)

    def _flush(self) -> None:
        try:
            self._outbox = self._outbox[self._connection.send(self._outbox) :]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._outbox:
            self.deadline = self.deadline or uptime() + IDLE_SECONDS
            self._server.host.poller.add(self._connection.fileno(), self._flush, writable=True)
        elif self._last:
            self.close()
        else:
            self.deadline = None
            self._server.host.poller.add(self._connection.fileno(), self.read)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._server.host.poller.remove(self._connection.fileno())
            self._connection.close()
            self._server.callers[self.uid].remove(self)


class LocalServer:
    def __init__(self, host: Host, handle: Callable[[Caller, dict[str, Any]], None]) -> None:
        self.host, self._handle = host, handle
        self.callers: dict[int, set[Caller]] = collections.defaultdict(set)
        self.folder = host.config.root / RUN_FOLDER
        self.folder.mkdir(0o755, parents=True, exist_ok=True)
        self.folder.chmod(0o755)
        self._listener = socket.socket(socket.AF_UNIX)
        # Bound through the folder's descriptor, since a socket's own path may have only 107 bytes.
        # It gets its name once it listens, so whoever finds it can use it.
        folder = os.open(self.folder, os.O_PATH)
        draft = self.folder / ".agent.sock"
        try:
            draft.unlink(missing_ok=True)
            (self.folder / "agent.sock").unlink(missing_ok=True)
            self._listener.bind(f"/proc/self/fd/{folder}/{draft.name}")
        finally:
            os.close(folder)
        draft.chmod(0o666)
        self._listener.listen(1024)
        self._listener.setblocking(False)
        draft.replace(self.folder / "agent.sock")
        host.poller.add(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            caller = Caller(self, self._listener.accept()[0])
        except OSError:
            return
        theirs = self.callers[caller.uid]
        theirs.add(caller)
        if sum(not other.parked for other in theirs) > CALLERS_PER_USER:
            message = f"You have {CALLERS_PER_USER} requests open with this host's agent. Try again shortly."
            caller.refuse(Refused(429, "too_many", message, retry=True))
        else:
            caller.read()

    def answer(self, caller: Caller, line: bytes) -> None:
        request = None
        with contextlib.suppress(ValueError, RecursionError):
            request = json.loads(line)
        try:
            if not isinstance(request, dict):
                raise Refused(400, "invalid", "A request is one JSON object on one line.")
            self._handle(caller, request)
        except Refused as refusal:
            caller.refuse(refusal)
        except Exception:
            caller.refuse(agent_error())
            raise

    def drop_slow_callers(self) -> None:
        for caller in [caller for theirs in self.callers.values() for caller in theirs]:
            if caller.deadline is not None and uptime() > caller.deadline:
                caller.close()

    def close(self) -> None:
        """The socket's file stays, so that a command can tell a restarting agent from a host without one."""
        self._listener.close()
