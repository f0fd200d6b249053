"""`labctl run` and `labctl shell`, with the real server and the real command."""

import signal
import subprocess

import pytest

from tests.harness import wait_for
from tests.harness.processes import alive

WAITS = ["sh", "-c", 'echo "$LABCTL_RESERVATION $CUDA_VISIBLE_DEVICES"; read line']


@pytest.fixture
def host(lab):
    host = lab.add_host("gpu:2", grace=0.2)
    yield host
    host.close()


def begin(host, user, *arguments):
    return host.spawn(user, "run", *arguments, "--", *WAITS, stdin=subprocess.PIPE)


def started(process):
    """The reservation and the GPUs that a command was given."""
    number, devices = process.stdout.readline().split()
    return int(number), devices


def finish(process):
    process.communicate("\n", timeout=60)
    assert process.returncode == 0


def end_reason(lab, number):
    return wait_for(lambda: lab.eval(f"Reservation.objects.get(pk={number}).end_reason"), "the end")


def reservations(lab, host):
    return lab.eval(
        f"list(Session.objects.filter(host__name={host.name!r}).values_list('reservation', flat=True))"
    )


def test_each_run_inside_a_reservation_gets_a_gpu_of_its_own_and_waits_its_turn(lab, host, alice):
    reservation = host.json(alice, "reserve", "gpu:2", "--host", host.name)
    uuids = [device["uuid"] for device in reservation["devices"]]
    by_hand = alice.hold(host.node(0))
    first = begin(host, alice, "gpu:1")
    assert started(first) == (reservation["id"], uuids[1])

    second = begin(host, alice, "gpu:1")
    assert any("Waiting for a free device" in line for line in second.stderr)
    assert host.labctl(alice, "run", "gpu:1", "--no-wait", "--", "true").returncode == 3
    assert "you hold only gpu0, gpu1" in host.labctl(alice, "run", "gpu:3", "--", "true").stderr
    assert "--new" in host.labctl(alice, "run", "--signal", "USR1@60", "--", "true").stderr

    host.agent.kill()  # The first run's claim and the second's wait both outlast the agent.
    host.start()
    by_hand.kill()
    assert started(second) == (reservation["id"], uuids[0])
    first.kill()
    finish(second)
    wait_for(
        lambda: lab.eval(
            f"Session.objects.filter(reservation={reservation['id']}, outcome='crashed').count()"
        )
    )
    assert lab.eval(f"Reservation.objects.get(pk={reservation['id']}).state") == "active"


def test_runs_inside_a_run_share_its_gpus_and_do_not_end_it(lab, host, alice):
    inner = "labctl run gpu:1 -- sh -c 'echo $LABCTL_RESERVATION'"
    outer = host.spawn(
        alice, "run", "gpu:2", "--", "sh", "-c", f"{inner}; {inner}; read _", stdin=subprocess.PIPE
    )
    number = int(outer.stdout.readline())
    assert int(outer.stdout.readline()) == number and set(reservations(lab, host)) == {number}
    finish(outer)
    assert end_reason(lab, number) == "finished"


def test_a_lost_state_file_loses_no_session_and_books_nothing_twice(lab, host, alice, bob):
    running = begin(host, alice, "gpu:2")
    number, _ = started(running)
    waiting = begin(host, bob, "gpu:2")
    wait_for(lambda: len(reservations(lab, host)) == 2)
    host.agent.kill()
    (host.root / "var/lib/labctl/state.json").unlink()
    host.start()
    assert running.poll() is None and alice.can_open(host.node(0))

    finish(running)
    assert sorted(reservations(lab, host)) == [number, started(waiting)[0]]
    assert end_reason(lab, number) == "finished"


def test_dying_while_waiting_cancels_and_a_release_ends_the_wait_or_the_command(lab, host, alice, bob):
    running = begin(host, alice, "gpu:2")
    number, _ = started(running)
    waits = []
    for count in (2, 3):
        waits.append(begin(host, bob, "gpu:2"))
        wait_for(lambda count=count: len(reservations(lab, host)) == count)
    _, killed, released = sorted(reservations(lab, host))
    waits[0].kill()
    assert end_reason(lab, killed) == "cancelled"
    host.json(bob, "release", released)
    assert waits[1].wait(60) == 3 and "ended before the command began" in waits[1].stderr.read()
    host.json(alice, "release", number)
    assert running.wait(60) == -signal.SIGTERM


def test_a_run_that_leaves_workers_has_crashed_and_a_shell_waits_for_them(lab, host, alice):
    leave = f"exec 3<{host.node(0)}; sleep 3600 >/dev/null 2>&1 & echo $LABCTL_RESERVATION $!"
    number, worker = map(int, host.labctl(alice, "run", "gpu:2", "--", "sh", "-c", leave).stdout.split())
    assert end_reason(lab, number) == "crashed"
    wait_for(lambda: not alive(worker))

    shell = host.spawn(alice, "shell", "gpu:2", stdin=subprocess.PIPE, env={"SHELL": "/bin/sh"})
    number, worker = map(int, shell.communicate(leave + "\n", timeout=60)[0].split())
    host.labctl(alice, "env")  # Answered after a pass that has seen the shell gone.
    assert alive(worker) and lab.eval(f"Reservation.objects.get(pk={number}).state") == "active"
    alice.run(["sh", "-c", f"kill {worker}"])
    assert end_reason(lab, number) == "finished"


def test_the_next_line_of_a_script_finds_a_finished_runs_devices_free(host, alice):
    script = f"""if True:
        import json, socket, subprocess
        def ask(path):
            with socket.socket(socket.AF_UNIX) as agent:
                subprocess.run(["labctl", "run", "gpu:2", "--", "true"], check=True)
                agent.connect({str(host.socket)!r})
                agent.sendall(json.dumps(dict(op="api", method="GET", path=path)).encode() + b"\\n")
                return json.loads(agent.makefile().readline())["body"]["results"]
        print([ask("/api/v1/reservations/?user=me&state=open&host={host.name}") for _ in range(5)])
    """
    assert alice.run([alice.python, "-c", script], env=host.env).stdout == "[[], [], [], [], []]\n"


def test_a_run_with_no_request_and_no_reservation_says_what_to_type(host, alice):
    done = host.labctl(alice, "run", "--", "true")
    assert done.returncode == 2 and "labctl run gpu:1" in done.stderr
