"""The keeper by itself, with real users and locks. The tests supply the clock."""

import fcntl
import os
import stat
import struct

import pytest

from hostagent.drivers.base import LockFindings, LockSituation
from hostagent.drivers.tpu import driver as tpu
from hostagent.drivers.tpu.lockfile import Lockfile
from hostagent.linux.accounts import Account
from labcore.protocol import ProcessInfo
from labcore.tpu import locks
from tests.agent.tpu import libtpu
from tests.agent.tpu.stand_in import CANNOT_OPEN, LOCKED
from tests.harness import needs, wait_for


class Host:
    def __init__(self):
        self.root, self.now = libtpu.bare_machine(), 1000.0
        self.lockfile, self.logs = libtpu.lockfile(self.root), self.root / "tmp/tpu_logs"
        self.driver = tpu.find(self.root, simulated=True)

    def restart(self):
        self.driver.close()
        self.driver = tpu.find(self.root, simulated=True)

    def tend(self, holder=None, *, after=0, on_chips=(), overdue=(), enforce=True, open_to_all=False):
        def described(pids):
            return tuple(ProcessInfo(pid, 999.5, "alice", "python train.py") for pid in pids)

        self.now += after
        situation = LockSituation(
            now=self.now,
            enforce=enforce,
            holder=holder and account(holder),
            open_to_all=open_to_all,
            devices=("chip",),
            on_chips=described(on_chips),
            on_lock=described(self.driver.locks.holders()),
            overdue=frozenset(overdue),
        )
        return self.driver.locks.tend(situation)

    def lasting(self, holder=None, **situation):
        """The problems that are reported within nine seconds."""
        self.tend(holder, **situation)
        return self.tend(holder, after=9, **situation).problems


def account(user):
    return Account(user.name, user.uid, user.uid)


@pytest.fixture
def host():
    needs.root()
    host = Host()
    yield host
    host.driver.close()


@pytest.mark.parametrize("ending", libtpu.ENDINGS)
@pytest.mark.parametrize("version", libtpu.VERSIONS)
def test_a_leftover_blocks_the_next_user_until_it_is_repaired_in_place(host, alice, bob, version, ending):
    job = libtpu.start(alice, host.root, version)
    job.send_signal(libtpu.ENDINGS[ending])
    job.wait()
    left = version in ("2022", "0.0.47") or ending != "exit"
    blocks = left and (version != "0.0.47" or locks.only_root_may_share())
    assert host.lockfile.exists() == left
    if not left:
        return
    assert libtpu.attempt(bob, host.root, version) == (CANNOT_OPEN if blocks else "started")

    inode = host.lockfile.stat().st_ino
    (mended,) = host.tend(bob).mended
    assert (mended.kind, mended.user) == ("lock_leftover", "alice")
    assert libtpu.attempt(bob, host.root, version) == "started"
    assert libtpu.attempt(alice, host.root, version) == CANNOT_OPEN
    assert (host.lockfile.stat().st_ino, host.lockfile.stat().st_uid) == (inode, 0)
    assert host.tend(bob).mended == ()


def test_a_held_lockfile_is_taken_over_with_its_lock_intact(host, alice, bob):
    job = libtpu.start(alice, host.root)
    inode = host.lockfile.stat().st_ino
    assert host.tend(bob, on_chips=[job.pid]).mended == ()
    assert (host.lockfile.stat().st_ino, host.lockfile.stat().st_uid) == (inode, 0)
    assert host.driver.locks.holders() == {job.pid}
    assert libtpu.attempt(bob, host.root) == LOCKED


def test_the_holder_can_neither_change_nor_remove_the_file(host, alice):
    host.tend(alice)
    for command in (["chmod", "666"], ["rm", "-f"], ["mv", "-t", alice.home]):
        assert alice.run([*command, host.lockfile]).returncode != 0


def test_a_held_lockfile_that_its_holder_hard_links_is_never_replaced(host, alice):
    host.tend(alice)
    job = libtpu.start(alice, host.root)
    inode = host.lockfile.stat().st_ino
    assert alice.run(["ln", host.lockfile, alice.home / "link"]).returncode == 0
    assert not host.tend(alice, on_chips=[job.pid]).blocked
    host.restart()
    assert f"process {job.pid} has it locked" in host.tend(alice, on_chips=[job.pid]).blocked
    assert host.lockfile.stat().st_ino == inode


def snapshot(folder):
    return {
        path: (found.st_mode, found.st_uid, os.listxattr(path), path.is_file() and path.read_text())
        for path in [folder, *folder.rglob("*")]
        for found in [path.stat()]
    }


PLANTS = {
    "symlink to a file": 'ln -s "$2/secret" "$1"',
    "symlink to a folder": 'ln -s "$2" "$1"',
    "dangling symlink": 'ln -s "$2/new" "$1"',
    "hard link": 'ln "$2/shared" "$1"',
    "FIFO": 'mkfifo "$1"',
    "directory": 'mkdir -m 700 "$1" && ln -s "$2" "$1/bob" && echo mine > "$1/notes"',
}


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize("name", ["libtpu_lockfile", "tpu_logs"])
def test_what_is_planted_at_either_path_changes_nothing_outside(host, open_dir, alice, bob, name, plant):
    for file, mode in {"secret": 0o600, "shared": 0o666}.items():
        (open_dir / file).write_text("precious")
        (open_dir / file).chmod(mode)
    before = snapshot(open_dir)
    assert alice.run(["sh", "-c", PLANTS[plant], "sh", host.root / "tmp" / name, open_dir]).returncode == 0

    findings = host.tend(bob)

    assert snapshot(open_dir) == before
    assert (findings.blocked, findings.problems) == ("", ())
    assert len(findings.mended) == (name == "libtpu_lockfile")
    assert libtpu.attempt(bob, host.root) == "started"
    assert bob.run(["touch", host.logs / "a", host.logs / "bob/b"]).returncode == 0
    assert snapshot(open_dir) == before
    if plant == "directory":
        assert [path.read_text() for path in host.root.glob(f"tmp/{name}*/notes")] == ["mine\n"]


def test_logs_work_for_everyone_and_the_holder_has_a_private_folder(host, alice, bob):
    alice.run(["mkdir", "-m", "755", host.logs])
    assert bob.run(["touch", host.logs / "log"]).returncode != 0
    host.tend(bob)
    assert (stat.S_IMODE(host.logs.stat().st_mode), host.logs.stat().st_uid) == (0o1777, 0)
    environment = host.driver.environment(host.driver.discover(), account(bob))
    assert environment.set == {"JAX_PLATFORMS": "tpu,cpu", "TPU_LOG_DIR": str(host.logs / "bob")}
    assert "TPU_VISIBLE_CHIPS" in environment.unset
    assert bob.run(["touch", host.logs / "log", host.logs / "bob/log"]).returncode == 0
    assert alice.run(["ls", host.logs / "bob"]).returncode != 0


def test_others_are_kept_on_the_cpu_only_where_the_chips_are_closed_to_them(host, alice):
    host.tend()
    assert host.driver.environment([], None).set == {"JAX_PLATFORMS": "cpu"}
    host.tend(open_to_all=True)
    assert host.driver.environment([], None).set == {}
    assert libtpu.attempt(alice, host.root) == "started"
    assert host.tend().mended == ()
    assert libtpu.attempt(alice, host.root) == CANNOT_OPEN


def test_unlocking_opens_the_same_file_to_all(host, alice, bob):
    host.tend(alice)
    inode = host.lockfile.stat().st_ino
    Lockfile(host.root).open_to_all()
    assert libtpu.attempt(bob, host.root) == "started"
    assert host.lockfile.stat().st_ino == inode


def test_watch_mode_reports_a_leftover_and_changes_nothing(host, alice):
    libtpu.attempt(alice, host.root, "2022")
    before = snapshot(host.root)
    (problem,) = host.lasting(enforce=False)
    assert (problem.kind, problem.user) == ("lock_leftover", "alice")
    assert len(host.tend(enforce=False).would_do) == 2
    assert snapshot(host.root) == before


def test_a_healthy_job_is_no_problem_nor_is_one_that_skips_the_lock(host, alice):
    host.tend(alice)
    job = libtpu.start(alice, host.root)
    assert host.lasting(alice, on_chips=[job.pid]) == ()
    job.kill()
    job.wait()
    assert host.lasting(alice, on_chips=[alice.hold(host.root / "dev/accel0").pid]) == ()


def test_a_lock_with_no_chip_is_given_time_to_start(host, alice):
    host.tend(alice)
    job = libtpu.start(alice, host.root, then="no-chips")
    assert host.tend(alice).problems == host.tend(alice, after=2).problems == ()
    (problem,) = host.tend(alice, after=7).problems
    assert (problem.kind, problem.processes[0].pid) == ("lock_idle", job.pid)
    host.restart()
    assert [each.cause for each in host.tend(alice).problems] == [problem.cause]


@pytest.mark.parametrize("restart", [False, True])
def test_the_holder_of_a_deleted_file_is_found(host, alice, restart):
    host.tend(alice)
    job = libtpu.start(alice, host.root)
    host.lockfile.unlink()
    if restart:
        host.restart()
    (problem,) = host.lasting(alice, on_chips=[job.pid])
    assert (problem.kind, problem.processes[0].pid) == ("lock_deleted", job.pid)
    job.kill()
    job.wait()
    assert host.tend(alice) == LockFindings() and host.driver.locks.holders() == set()


def test_a_forked_child_and_an_overdue_holder_are_told_apart(host, alice):
    host.tend(alice)
    forked = libtpu.start(alice, host.root, then="fork")
    forked.wait()
    assert [each.kind for each in host.lasting(alice, on_chips=[forked.worker])] == ["lock_forked"]
    job = libtpu.start(alice, host.root)
    assert [each.kind for each in host.lasting(on_chips=[job.pid], overdue=[job.pid])] == ["lock_overdue"]


def test_a_lock_that_the_kernel_gives_no_pid_for_is_traced(host, alice):
    host.tend(alice)
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
    code = f"import fcntl, time; f = open({str(host.lockfile)!r}, 'w')\n"
    job = alice.popen(
        [alice.python, "-c", f"{code}fcntl.fcntl(f, fcntl.F_OFD_SETLK, {whole_file}); time.sleep(600)"]
    )
    assert wait_for(host.driver.locks.holders) == {job.pid}


@pytest.mark.parametrize(("version", "word"), [("0.0.42", "deleted"), ("0.0.47", "opened to everybody")])
def test_what_a_root_job_does_to_the_file_is_undone(host, alice, bob, version, word):
    host.tend(alice)
    libtpu.started(libtpu.under_sudo(alice, libtpu.command(alice, host.root, version))).wait()
    (mended,) = host.tend(alice).mended
    assert word in mended.summary and "sudo" in mended.summary
    assert (libtpu.attempt(alice, host.root), libtpu.attempt(bob, host.root)) == ("started", CANNOT_OPEN)
