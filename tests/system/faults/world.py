"""A production-shaped lab, and the faults that can befall it. Each fault is a context manager."""

import contextlib
import subprocess
import time
from dataclasses import dataclass

import psutil
import requests

from tests.harness import wait_for
from tests.harness.api import Api
from tests.harness.lab import healthy
from tests.harness.processes import free_port
from tests.system.faults.relay import Relay

# The agent's wall clock, moved by the number in a file. The system's own clock is not ours to set.
SKEW = """
import os, pathlib, time
_time, _file = time.time, pathlib.Path(os.environ["SKEW_FILE"])
time.time = lambda: _time() + float(_file.read_text())
time.time_ns = lambda: int(time.time() * 1e9)
"""


@dataclass
class Restore:
    backup_began: float
    resumed: float | None = None  # When the admin first let a host act on the restored database.
    finished: float | None = None


class Machine:
    """A host with a cable, a clock and a disk of its own."""

    def __init__(self, lab, name, front):
        self.cable = lab.keep(Relay([front.port]))
        self.skew_file = lab.folder / f"{name}.skew"
        self.set_skew(0)
        (lab.folder / "sitecustomize.py").write_text(SKEW)
        environment = {"PYTHONPATH": lab.folder, "SKEW_FILE": self.skew_file}
        self.host = lab.add_host("gpu:2", name, start=False, url=self.cable.url, env=environment)
        self.disk = self.host.root / "var"
        self.disk.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs", self.disk], check=True)
        lab.cleanup.callback(subprocess.run, ["umount", "--lazy", self.disk])
        self.host.start()

    def set_skew(self, seconds):
        draft = self.skew_file.with_suffix(".new")
        draft.write_text(str(seconds))
        draft.replace(self.skew_file)

    @contextlib.contextmanager
    def cut_off(self):
        self.cable.cut = True
        yield
        self.cable.cut = False

    @contextlib.contextmanager
    def skewed(self, seconds):
        self.set_skew(seconds)
        yield
        self.set_skew(0)

    @contextlib.contextmanager
    def full_disk(self):
        with contextlib.suppress(OSError):
            (self.disk / "filler").write_bytes(bytes(2**20))
        yield
        (self.disk / "filler").unlink()

    @contextlib.contextmanager
    def restarted_during(self, fault):
        with fault:
            time.sleep(1)  # Part of the fault: the agent's saved state falls behind.
            with killed(self.host.agent):
                pass
            yield

    def faults(self):
        return {
            "agent killed": lambda: killed(self.host.agent),
            "agent cut off": self.cut_off,
            "clock a day ahead": lambda: self.skewed(86400),
            "clock an hour behind": lambda: self.skewed(-3600),
            "disk full": self.full_disk,
            "agent restarted while cut off": lambda: self.restarted_during(self.cut_off()),
            "agent restarted with its clock ahead": lambda: self.restarted_during(self.skewed(86400)),
            "agent restarted on a full disk": lambda: self.restarted_during(self.full_disk()),
        }


@contextlib.contextmanager
def killed(*parts):
    for part in parts:
        if hasattr(part, "check"):
            part.check()  # Nothing may exit by itself.
        part.kill()
    yield
    for part in parts:
        part.start()


class World:
    def __init__(self, lab, postgres):
        self.lab, self.postgres, self.restores = lab, postgres, []
        ports = [lab.port, free_port()]
        self.webs = [lab.web, lab.service("web", "--port", ports[1])]
        worker, self.beat = lab.background
        self.workers = [worker, lab.service("worker")]
        self.parts = [*self.webs, *self.workers, self.beat]
        for part in self.parts:
            part.start()
        self.web_urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.wait_until_serving()
        self.front = lab.keep(Relay(ports))
        self.admin = Api(self.front.url, lab.admin.token)
        self.machines = [Machine(lab, name, self.front) for name in ("atlas", "borealis", "cirrus")]
        self.hosts = [machine.host for machine in self.machines]
        self.bystander = lab.add_host("gpu:8", "idle", url=self.front.url)
        self.nodes = {device["uuid"]: device["nodes"][0] for device in self.admin.results("devices/")}

    def wait_until_serving(self):
        def serving():
            return all(part.check() for part in self.parts) and all(map(healthy, self.web_urls))

        wait_for(serving, "both web processes", timeout=180, interval=0.3)

    def idle_megabytes(self):
        return psutil.Process(self.bystander.agent.pid).memory_info().rss / 2**20

    @contextlib.contextmanager
    def until_recovered(self, fault):
        with fault:
            yield
        self.wait_until_serving()

    @contextlib.contextmanager
    def old_backup_restored(self):
        restore, backup = Restore(time.time()), self.lab.folder / "backup.gz"
        assert self.lab.command("backup", backup).returncode == 0
        yield
        self.restores.append(restore)
        with killed(*self.parts):
            done = self.lab.command("restore", backup, "--replace")
            assert done.returncode == 0, done.stderr
        self.wait_until_serving()
        restore.resumed = time.time()
        wait_for(self.resume_hosts, "every host to take the restored schedule", timeout=180, interval=0.5)
        restore.finished = time.time()

    def resume_hosts(self):
        """As an admin would, for each host that has raised the incident. True once none is left."""
        behind = self.lab.eval("[host.name for host in Host.objects.all() if host.agent_epoch != host.epoch]")
        for name in behind:
            with contextlib.suppress(requests.RequestException):
                self.admin.request("POST", "admin/resume/", json={"target": name})
        return not behind

    def faults(self):
        victims = {
            "one web killed": self.webs[:1],
            "both webs killed": self.webs,
            "one worker killed": self.workers[1:],
            "both workers killed": self.workers,
            "beat killed": [self.beat],
            "Redis killed": [self.lab.redis],
            "PostgreSQL killed": [self.postgres],
            "mail server down": [self.lab.smtp],
        }
        deaths = {name: lambda p=parts: self.until_recovered(killed(*p)) for name, parts in victims.items()}
        return deaths | {"old backup restored": self.old_backup_restored}
