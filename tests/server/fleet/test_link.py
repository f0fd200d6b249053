"""The agents' endpoints and the background work, on real servers."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from labcore import protocol
from labcore.versions import PROTOCOL_HEADER
from tests.harness import wait_for
from tests.server.fleet.reporting import problem, process
from tests.server.fleet.wire import Wire


@pytest.fixture
def wire(each_lab):
    return Wire(each_lab)


def test_a_waiting_poll_gets_a_booking_made_in_another_process(wire):
    held = wire.report()
    with ThreadPoolExecutor() as pool:
        polled = pool.submit(wait_for, lambda: wire.poll(held).json()["bookings"], "the booking")
        wire.book("ana")
        assert [booking["user"] for booking in polled.result()] == ["ana"]


def test_waiting_polls_hold_no_thread_and_no_connection(wire, each_lab):
    held = wire.report()
    headers = "".join(f"{name}: {value}\r\n" for name, value in wire.headers.items())
    request = f"GET {protocol.SCHEDULE_PATH}?epoch={held.epoch}&revision={held.revision} HTTP/1.1\r\n"
    with contextlib.ExitStack() as cleanup:
        address = ("127.0.0.1", each_lab.port)
        polls = [cleanup.enter_context(socket.create_connection(address, 120)) for _ in range(100)]
        for poll in polls:
            poll.sendall(f"{request}Host: localhost\r\n{headers}\r\n".encode())
        wire.report()  # It queues behind them, and needs one of the pool's 16 connections.
        assert psutil.Process(each_lab.web.pid).num_threads() < 50
        wire.book("ana")
        assert {poll.recv(12, socket.MSG_WAITALL) for poll in polls} == {b"HTTP/1.1 200"}


def test_what_is_not_a_known_agents_report_is_refused_with_the_reason(wire):
    def chunks():
        yield from [b" " * 65536] * 65

    for options, status, code in [
        ({"headers": {"Authorization": "Bearer wrong"}}, 401, "bad_token"),
        ({"headers": {"Authorization": f"Bearer {wire.lab.admin.token}"}}, 401, "bad_token"),
        ({"headers": {PROTOCOL_HEADER: "0"}}, 426, "agent_too_old"),
        ({"headers": {PROTOCOL_HEADER: "99"}}, 426, "server_too_old"),
        ({"data": b"\xff{"}, 400, "invalid"),
        ({"data": b"[" * 50_000}, 400, "invalid"),
        ({"json": {"boot_id": 3}}, 400, "invalid"),
        ({"data": chunks()}, 413, "too_large"),
    ]:
        answer = wire.post(**options)
        assert (answer.status_code, answer.json()["code"]) == (status, code)
    assert wire.lab.eval(f"Host.objects.get(name={wire.name!r}).last_seen") is None


def test_a_large_body_never_reaches_django(each_lab):
    answer = requests.post(f"{each_lab.url}/api/v1/reservations/", data=b" " * 100_000, timeout=60)
    assert (answer.status_code, answer.json()["code"]) == (413, "too_large")


def test_an_incident_is_mailed_once_each_and_an_outage_only_delays_the_mail(wire, each_lab):
    admin = each_lab.admin
    wire.report()
    wire.book("ana")
    each_lab.smtp.close()
    lock = problem(user="ana", processes=(process("ana"),), since=time.time())
    wire.report(problems=(lock,))
    admin.post("admin/reclaim/", {"target": wire.name, "reason": "stuck"})
    assert wire.report(problems=(lock,), boot_id="restarted").reservations[0].end_reason == "reclaimed"
    wait_for(lambda: each_lab.eval("Mail.objects.filter(tries__gt=0).exists()"), "a failed try")
    each_lab.smtp.start()

    def mailed():
        return [
            len(each_lab.smtp.to(f"{name}@lab.test", f"open on {wire.name}")) for name in ("admin", "ana")
        ]

    wait_for(
        lambda: all(mailed()) and not each_lab.eval("Mail.objects.filter(sent=None).exists()"), "the mail"
    )
    assert mailed() == [1, 1]
