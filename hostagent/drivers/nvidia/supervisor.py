"""The agent's end of the NVML child: deadlines, restarts, and retries that never block the loop."""

import json
import os
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

PYTHON = (sys.executable, "-I" if sys.flags.isolated else "-P")
PYTHON_START_SECONDS = 60
START_FACTOR = 4  # Without persistence mode, starting NVML wakes every GPU in turn.
RETRY_FACTOR = 2

NOT_SUPPORTED, NOT_FOUND, FUNCTION_NOT_FOUND, LOST, RESET_REQUIRED = 3, 6, 13, 15, 16
ERRORS = {
    NOT_SUPPORTED: "the driver does not support this",
    4: "the driver denies the agent access",
    NOT_FOUND: "the driver no longer lists it",
    9: "the NVIDIA kernel module is not loaded",
    12: "libnvidia-ml.so.1 is not installed",
    FUNCTION_NOT_FOUND: "the driver is too old for this",
    LOST: "it has fallen off the bus",
    RESET_REQUIRED: "it needs a reset",
    18: "driver and library versions differ: the driver was upgraded and not reloaded",
}


def error_text(code: int) -> str:
    return f"{ERRORS[code]} (NVML error {code})" if code in ERRORS else f"NVML error {code}"


class NvmlError(Exception):
    """NVML gave an error, or with no `code`, no answer."""

    def __init__(self, text: str, code: int | None = None) -> None:
        super().__init__(text)
        self.code = code


class Child:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.buffer = b""
        self.process = subprocess.Popen(
            [*PYTHON, str(Path(__file__).with_name("child.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def start(self) -> str:
        """Load NVML, and give the driver's version."""
        self._answer(PYTHON_START_SECONDS)
        return str(self.ask("start", seconds=self.timeout * START_FACTOR))

    def ask(self, method: str, seconds: float = 0, **arguments: object) -> Any:
        seconds = seconds or self.timeout
        assert self.process.stdin
        with suppress(BrokenPipeError):  # Reading the answer finds that out too.
            self.process.stdin.write(
                json.dumps({"ask": method, "seconds": seconds, **arguments}).encode() + b"\n"
            )
        return self._answer(seconds)

    def _answer(self, seconds: float) -> Any:
        assert self.process.stdout
        deadline = time.monotonic() + seconds
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        while True:
            while b"\n" not in self.buffer:
                if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
                    raise NvmlError(f"NVML gave no answer in {seconds:g} s")
                if not (data := os.read(self.process.stdout.fileno(), 65536)):
                    raise NvmlError("NVML crashed")
                self.buffer += data
            line, _, self.buffer = self.buffer.partition(b"\n")
            if line.startswith((b'{"value"', b'{"error"')):  # The library prints warnings of its own.
                break
        answer = json.loads(line)
        if "error" in answer:
            raise NvmlError(error_text(answer["error"]), answer["error"])
        return answer["value"]

    def library_was_replaced(self) -> bool:
        try:
            maps = Path(f"/proc/{self.process.pid}/maps").read_bytes()
        except OSError:
            return False
        return any(b"libnvidia-ml" in line and line.endswith(b"(deleted)") for line in maps.splitlines())

    def close(self, seconds: float | None = 0.2) -> None:
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            pipe.close()
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:  # Stuck in the kernel, where not even SIGKILL reaches.
            threading.Thread(target=self.process.wait, daemon=True).start()


class Retry:
    """Tries what failed again and again, in children of its own, until it works."""

    def __init__(self, error: NvmlError, index: int | None, timeout: float) -> None:
        self.error = error
        self.worked = False
        self._child: Child | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=(index, timeout), daemon=True).start()

    def _run(self, index: int | None, timeout: float) -> None:
        while not self.worked and not self._stopped.wait(timeout * RETRY_FACTOR):
            try:
                child = self._child = Child(timeout)
            except OSError:
                continue
            try:
                child.start()
                if index is None:
                    child.ask("count")
                else:
                    child.ask("exercise", index=index)
                self.worked = True
            except NvmlError as error:
                self.error = error
                # For one GPU, an error is an answer: asking it directly is safe again.
                self.worked = index is not None and error.code is not None
            finally:
                child.close(seconds=None)  # Waiting keeps unkillable children from piling up.

    def stop(self) -> None:
        self._stopped.set()
        if self._child:
            self._child.process.kill()


class Nvml:
    """NVML, or the reason why not. What has failed is not asked again until a Retry has seen it work."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.version = ""
        self._child: Child | None = None
        self._retries: dict[int | None, Retry] = {}  # By GPU index; None is the library as a whole.

    def trouble(self, index: int | None = None) -> NvmlError | None:
        retry = self._retries.get(index)
        if retry and retry.worked:
            del self._retries[index]
            return None
        return retry.error if retry else None

    def set_aside(self, index: int | None, error: NvmlError) -> None:
        if index not in self._retries:
            self._retries[index] = Retry(error, index, self.timeout)

    def ask(self, method: str, index: int | None = None, **arguments: object) -> Any:
        if known := self.trouble() or self.trouble(index):
            raise NvmlError(str(known), known.code)
        child = self._running_child()
        try:
            return child.ask(method, 0, **arguments, **({} if index is None else {"index": index}))
        except NvmlError as error:
            if error.code is None or index is None:
                self.restart()
                self.set_aside(index, error)
            raise

    def notice_upgrade(self) -> None:
        """The child keeps the library that it loaded, and would hide a mismatch that every new job meets."""
        if self._child and self._child.library_was_replaced():
            self.restart()

    def restart(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def close(self) -> None:
        self.restart()
        for retry in self._retries.values():
            retry.stop()
        self._retries.clear()

    def _running_child(self) -> Child:
        if self._child and self._child.process.poll() is None:
            return self._child
        self.restart()
        try:
            self._child = Child(self.timeout)
            self.version = self._child.start()
        except (NvmlError, OSError) as error:
            self.restart()
            failure = error if isinstance(error, NvmlError) else NvmlError(f"cannot start NVML: {error}")
            self.set_aside(None, failure)
            raise failure from None
        return self._child
