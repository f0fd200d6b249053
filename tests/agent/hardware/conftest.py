import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.agent.hardware.gpus import Gpus
from tests.harness import needs, wait_for
from tests.harness.processes import BIN, clean_environment
from tests.harness.users import new_open_dir


def agent_command(*args, env=None, **options):
    argv = [BIN / "labctl-agent", *map(str, args)]
    if "stdin" not in options:
        options["stdin"] = subprocess.DEVNULL
    environment = clean_environment(**(env or {}))
    return subprocess.run(argv, capture_output=True, text=True, env=environment, timeout=200, **options)


@pytest.fixture
def gpus(monkeypatch):
    made = Gpus(new_open_dir())
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made


class Cgroup:
    """A new cgroup below this process's own. Only what a test starts with `inside` is ever in it."""

    def __init__(self):
        needs.root()
        mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
        own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
        if not mounts:
            needs.missing("needs cgroup v2")
        self.path = Path(mounts[0] + own) / f"labctl-test-{os.urandom(4).hex()}"
        try:
            self.path.mkdir()
        except OSError:
            needs.missing("needs to make a cgroup")

    def inside(self, uid, *argv):
        """The command line that runs `argv` in here as that uid."""
        become = ["setpriv", "--reuid", str(uid), "--regid", str(uid), "--clear-groups"]
        join = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
        return ["sh", "-c", join, str(self.path), *become, *map(str, argv)]

    def attempt(self, uid, node):
        """What opening the node gives: "opens", or the system's words for the error."""
        argv = self.inside(uid, "sh", "-c", 'exec 3<>"$0"', node)
        done = subprocess.run(argv, capture_output=True, text=True, env={"PATH": os.defpath}, cwd="/")
        return done.stderr.rpartition(": ")[2].strip() if done.returncode else "opens"

    def remove(self):
        try:
            self.path.rmdir()
        except OSError:
            return False
        return True


@pytest.fixture
def cgroup():
    made = Cgroup()
    yield made
    wait_for(made.remove, "the cgroup to empty")
