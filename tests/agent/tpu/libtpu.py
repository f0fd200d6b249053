"""Runs the stand-in for libtpu on a simulated machine."""

import functools
import shutil
import signal
from pathlib import Path

from labcore.tpu import sysfs as tpu_sysfs
from tests.agent.tpu import stand_in
from tests.harness.users import new_open_dir

VERSIONS = list(stand_in.MODES)
ENDINGS = {"exit": signal.SIGUSR1, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}


@functools.cache
def script():
    return shutil.copyfile(stand_in.__file__, new_open_dir() / "train.py")


def bare_machine():
    """A TPU host with no agent."""
    root = new_open_dir()
    tpu_sysfs.make_machine(root, 4)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    return root


def lockfile(root):
    return Path(root, "tmp/libtpu_lockfile")


def command(user, root, version="0.0.42", *then):
    return [user.python, script(), root, version, *then]


def under_sudo(user, argv):
    """As sudo leaves a process: root, with the user's login uid."""
    prefix = ["sh", "-c", f'echo {user.uid} > /proc/self/loginuid && exec "$@"', "sh"]
    return user.popen([*prefix, *argv], user=0, group=0)


def attempt(user, root, version="0.0.42"):
    """What a short job says: "started", or its error."""
    said = user.run(command(user, root, version)).stdout.strip()
    return "started" if said.startswith("started") else said


def started(process):
    """The process, once it has the lock. `worker` is the pid that goes on."""
    line = process.stdout.readline()
    assert line.startswith("started"), line or process.stderr.read()
    process.worker = int(line.split()[1])
    return process


def start(user, root, version="0.0.42", then="hold"):
    return started(user.popen(command(user, root, version, then)))
