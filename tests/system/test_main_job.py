"""The main job, as real Unix users with real processes, on both engines."""

import signal
import subprocess

import pytest

from tests.harness import wait_for
from tests.harness.processes import alive


@pytest.fixture
def host(each_lab, alice):
    host = each_lab.add_host("gpu:2")
    yield host
    host.close()


def nodes_of(reservation):
    return [node for device in reservation["devices"] for node in device["nodes"]]


def end_soon(lab, ending, following=None):
    """Bring the end of one reservation, and the start of the one that follows it, to two seconds from now."""
    lab.eval(f"""
        from datetime import timedelta
        from reservations.services.core import locking, wake
        soon = now + timedelta(seconds=2)
        with locking.placement_lock():
            Reservation.objects.filter(pk={ending}).update(end=soon)
            Allocation.objects.filter(reservation={ending}).update(end=soon)
            Reservation.objects.filter(pk={following}).update(start=soon)
            Allocation.objects.filter(reservation={following or 0}).update(start=soon)
            wake.hosts_changed(list(Host.objects.values_list("pk", flat=True)))
    """)


def test_booked_gpus_open_for_the_holder_alone(host, alice, bob):
    booked = host.json(alice, "reserve", "gpu:1", "--hours", "4", "--host", host.name)
    [node] = nodes_of(booked)
    [spare] = {str(host.node(0)), str(host.node(1))} - {node}

    assert alice.can_open(node)
    assert not bob.can_open(node)
    assert not alice.can_open(spare)
    assert alice.run(["chmod", "666", node]).returncode != 0
    assert not bob.can_open(node)

    refused = host.labctl(bob, "reserve", "gpu:2", "--hours", "1", "--host", host.name)
    assert refused.returncode == 3
    assert "alice" in refused.stderr

    host.json(alice, "release", booked["id"])
    wait_for(lambda: not alice.can_open(node), "the node to close")


def test_a_job_that_ignores_sigterm_is_gone_before_the_next_holder_gets_in(each_lab, host, alice, bob):
    booked = host.json(alice, "reserve", "gpu:2", "--hours", "4", "--host", host.name)
    stubborn = alice.hold(*nodes_of(booked), ignore_sigterm=True)
    look = f"cut -d' ' -f3 /proc/{stubborn.pid}/stat; exec 3<>{host.node(0)}"
    waiting = host.spawn(bob, "run", "gpu:2", "--", "sh", "-c", look)
    wait_for(lambda: each_lab.admin.results("reservations/", host=host.name, state="waiting"), "bob's wait")

    end_soon(each_lab, booked["id"])

    state_seen, _ = waiting.communicate(timeout=120)
    assert (waiting.returncode, state_seen) == (0, "Z\n")
    assert stubborn.wait() == -signal.SIGKILL
    assert each_lab.admin.get(f"reservations/{booked['id']}/")["end_reason"] == "expired"
    wait_for(lambda: each_lab.smtp.to("alice@lab.test", str(stubborn.pid)), "a mail that names the process")


def test_killing_a_run_ends_its_workers_and_frees_the_devices(each_lab, host, alice, bob):
    script = f"exec 3<>{host.node(0)}; sleep 600 & echo $! $LABCTL_RESERVATION; wait"
    job = host.spawn(alice, "run", "gpu:2", "--", "sh", "-c", script)
    worker, reservation = map(int, job.stdout.readline().split())

    job.kill()

    wait_for(lambda: not alive(worker), "the worker to be ended")
    ended = wait_for(lambda: each_lab.admin.get(f"reservations/{reservation}/")["end_reason"], "the end")
    assert ended == "crashed"
    booked = host.json(bob, "reserve", "gpu:2", "--hours", "1", "--host", host.name)
    assert all(map(bob.can_open, nodes_of(booked)))
    assert not alice.can_open(host.node(0))


def test_back_to_back_reservations_give_no_warning_and_no_signal(each_lab, host, alice):
    first = host.json(alice, "reserve", "gpu:1", "--hours", "2", "--host", host.name)
    second = host.json(
        alice, "reserve", "gpu:1", "--hours", "2", "--host", host.name, "--start", first["end"]
    )
    assert nodes_of(second) == nodes_of(first)
    job = alice.hold(*nodes_of(first))

    end_soon(each_lab, first["id"], second["id"])

    wait_for(lambda: each_lab.admin.get(f"reservations/{second['id']}/")["granted"], "the second's grant")
    settled = f"Allocation.objects.get(reservation={first['id']}).settled"
    wait_for(lambda: each_lab.eval(settled), "the host to be done with the first")
    assert job.poll() is None
    assert each_lab.eval(f"[each.text for each in Notice.objects.filter(reservation={first['id']})]") == []


def test_work_from_a_shell_runs_on_into_its_users_next_reservation(each_lab, host, alice):
    shell = host.spawn(alice, "shell", f"{host.name}/gpu1", "--hours", "2", "--json", stdin=subprocess.PIPE)
    next(line for line in shell.stderr if "Type `exit`" in line)
    [first] = each_lab.admin.results("reservations/", host=host.name, state="open")
    second = host.json(
        alice, "reserve", "gpu:1", "--hours", "2", "--host", host.name, "--start", first["end"]
    )
    assert nodes_of(second) == nodes_of(first)
    job = alice.hold(*nodes_of(first))

    end_soon(each_lab, first["id"], second["id"])

    wait_for(
        lambda: each_lab.eval(f"Allocation.objects.get(reservation={first['id']}).settled"), "the first's end"
    )
    assert job.poll() is None
    assert each_lab.eval(f"[each.text for each in Notice.objects.filter(reservation={first['id']})]") == []
