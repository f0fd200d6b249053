"""A job for the fault suite, run as a Unix user. It logs what happens to it, a JSON line each.

usage: job.py LOG NAME work|hold|fork|intrude [NODE...]
With no nodes it opens those of CUDA_VISIBLE_DEVICES, which it looks up in the variable NODES.
"""

import contextlib
import fcntl
import json
import os
import signal
import struct
import sys
import time

log_path, name, behaviour, *nodes = sys.argv[1:]


def log(event, **details):
    line = json.dumps({"job": name, "event": event, "at": time.time(), "pid": os.getpid(), **details})
    descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def lock(descriptor, command, kind, start, length):
    return struct.unpack(
        "hhqqi", fcntl.fcntl(descriptor, command, struct.pack("hhqqi", kind, 0, start, length, 0))
    )


def others_on(descriptor):
    """Each user locks the byte numbered by their uid, so the kernel knows who else has the node open."""
    me = os.getuid()
    lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, me, 1)
    found = [lock(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *span) for span in [(0, me), (me + 1, 0)]]
    return [uid for kind, _, uid, _, _ in found if kind != fcntl.F_UNLCK]


def on_sigterm(*_):
    log("sigterm")
    if not os.environ.get("STUBBORN"):
        os._exit(0)


def intrude():
    while True:
        for node in nodes:
            with contextlib.suppress(PermissionError):
                os.close(os.open(node, os.O_RDWR))
                log("intruded", node=node)
        time.sleep(0.05)


def use_devices():
    signal.signal(signal.SIGTERM, on_sigterm)
    if not nodes:
        nodes.extend(
            json.loads(os.environ["NODES"])[key] for key in os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        )
    for node in nodes:
        try:
            descriptor = os.open(node, os.O_RDWR)
        except PermissionError:
            return log("denied", node=node)
        if others := others_on(descriptor):
            log("shared", node=node, uids=others)
    if behaviour != "fork" or os.fork():
        log("opened")
    time.sleep(1 if behaviour == "work" else 3600)
    return log("done")


intrude() if behaviour == "intrude" else use_devices()
