"""Treats the lockfile and the chips as four generations of libtpu do.

    python stand_in.py ROOT VERSION [hold | fork | no-chips | subprocess]

It prints one line, "started PID" or the error. With a third word it then stays until it is signalled.
"""

import atexit
import contextlib
import fcntl
import glob
import os
import signal
import subprocess
import sys
import time

MODES = {"2022": 0o644, "2023": 0o600, "0.0.42": 0o600, "0.0.47": 0o666}
CANNOT_OPEN = "The TPU is already in use by another process probably owned by another user"
LOCKED = "Internal error when accessing libtpu multi-process lockfile"


def fail(message):
    print(message, flush=True)
    sys.exit(1)


def unlink(path):
    with contextlib.suppress(OSError):
        os.unlink(path)  # noqa: PTH108


def take_lock(path, version):
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, MODES[version])
    except OSError:
        fail(CANNOT_OPEN)
    if version == "0.0.47":
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o666)
    if version == "2023":
        atexit.register(unlink, path)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        fail(LOCKED)
    if version == "0.0.42":
        atexit.register(unlink, path)


def open_chips(root):
    for node in glob.glob(f"{root}/dev/accel*") + glob.glob(f"{root}/dev/vfio/[0-9]*"):  # noqa: PTH207
        try:
            os.open(node, os.O_RDWR)
        except OSError:
            fail("No jellyfish device found")


def main(root, version, then=""):
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))  # An ordinary exit, when the test says so.
    take_lock(f"{root}/tmp/libtpu_lockfile", version)
    if then == "subprocess":
        subprocess.run([sys.executable, __file__, root, version])
    elif then != "no-chips":
        open_chips(root)
    if then == "fork" and os.fork():
        os._exit(1)
    print("started", os.getpid(), flush=True)
    while then:
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
