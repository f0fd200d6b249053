"""Nothing that one user, one device or one chore does may stop the agent's other work."""

import os
import signal
import stat

import pytest

from hostagent.linux import processes
from hostagent.uplink import reporter
from tests.agent.loop.scripted import untouched
from tests.harness import wait_for

WORKERS = reporter.MOST_PROCESSES + 10
DEEP_FILE = """
import os, time
for _ in range(30):
    os.mkdir("d" * 200)
    os.chdir("d" * 200)
deep = open("file", "w")
print("open", flush=True)
time.sleep(3600)
"""


def troubled(machine, trouble):
    flag = machine.folder / "trouble"
    flag.touch()
    machine.start_with("troubled_agent.py", trouble, flag)
    return flag


def test_gates_are_kept_and_callers_answered_during_a_reset(new_machine, alice, bob):
    flag = troubled(machine := new_machine(), "reset")
    first = machine.grant(alice, 1)
    job = alice.hold(machine.nodes[1])
    order = machine.order("reset", 0)
    wait_for(lambda: "The reset has begun." in machine.agent.log)

    machine.publish(machine.ended(first), second := machine.reservation(bob, 1))
    wait_for(lambda: machine.admitted(1) == set())
    assert "the driver to say" in machine.state()["devices"][1]["waiting_for"]
    assert untouched(job)

    flag.unlink()
    assert machine.outcome(order).outcome == "done"
    machine.wait_for_grant(second)
    assert job.wait(60) == -signal.SIGTERM


def test_a_chore_that_keeps_failing_is_reported_and_stops_no_grant(new_machine, alice):
    troubled(machine := new_machine(), "chore")
    machine.grant(alice, 0)
    assert "out of order" in machine.problems()["agent_trouble"].summary


def test_a_job_with_very_many_workers_is_reported_in_part_and_ended_whole(new_machine, alice, bob):
    machine = new_machine()
    script = f'exec 3<"$0"; for i in $(seq {WORKERS}); do sleep 3600 & done; echo ready; wait'
    job = alice.popen(["sh", "-c", script, machine.nodes[0]])
    job.stdout.readline()
    latecomer = bob.hold(machine.nodes[0])
    machine.start()
    listed = wait_for(lambda: machine.server.reports and machine.report.devices[0].processes)
    assert len(listed) == reporter.MOST_PROCESSES
    assert {job.pid, latecomer.pid} <= {process.pid for process in listed}

    machine.grant(bob, 0)
    assert [process["pid"] for process in machine.state()["devices"][0]["processes"]] == [latecomer.pid]


def test_a_file_whose_path_is_too_long_to_read_hides_no_other_descriptor(alice):
    job = alice.popen([alice.python, "-c", DEEP_FILE])
    job.stdout.readline()
    assert [link.rpartition("/")[2] for link, _ in processes.descriptors(job.pid)] == ["0", "1", "2"]


@pytest.mark.parametrize("seen_in_time", [False, True])
def test_a_container_with_its_own_copy_of_a_real_node_is_found(new_machine, alice, bob, seen_in_time):
    machine = new_machine()
    node = machine.nodes[0]
    node.unlink()
    os.mknod(node, stat.S_IFCHR | 0o666, os.makedev(1, 7))  # As /dev/full.
    first = machine.start().grant(alice, 0)
    script = f"""
        mount -t tmpfs dev {node.parent} && mknod {node} c 1 7 && exec 3<{node} && echo open
        exec setpriv --reuid {alice.uid} sleep 3600
    """
    job = alice.popen(["unshare", "--mount", "sh", "-c", script], user=0, group=0)
    assert job.stdout.readline() == "open\n"
    wait_for(lambda: processes.stat(job.pid).name == "sleep")
    if seen_in_time:
        wait_for(lambda: machine.state()["devices"][0]["processes"], "the sweep to find it")
    machine.publish(machine.ended(first), second := machine.reservation(bob, 0))
    machine.wait_for_grant(second)
    assert job.poll() == -signal.SIGTERM


def test_a_caller_that_says_nothing_is_dropped(machine):
    with machine.connect() as connection, connection.makefile("rb") as answers:
        answers.read()  # It returns only once the agent has hung up.
    assert machine.ask(op="hello")["online"]
