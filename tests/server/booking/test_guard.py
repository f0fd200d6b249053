"""A device has one holder at a time, on both engines, by two guards that each suffice."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import needs
from tests.harness.lab import Lab


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def each_lab(request):
    """With a connection for every request, so that on a slow machine none gives up waiting for the pool."""
    with contextlib.closing(Lab(request.param, env={"LABCTL_DATABASE_CONNECTIONS": 45})) as lab:
        yield lab.start()


@pytest.fixture(scope="module")
def races(each_lab):
    """Calls a function of races.py beside the lab's database."""
    prelude = f"import sys; sys.path.append({str(needs.CHECKOUT)!r}); from tests.server.booking import races"
    return lambda call: each_lab.eval(f"{prelude}; races.{call}")


def test_forty_simultaneous_requests_for_eight_gpus_give_eight_bookings(each_lab, races):
    races("make_host('crowded', 8)")
    api, barrier = each_lab.add_user("ana"), threading.Barrier(40)
    each_lab.admin.get("devices/")  # The first request loads the API's modules.

    def request(_):
        barrier.wait(120)
        body = {"request": "gpu:1", "host": "crowded", "hours": "4"}
        return api.request("POST", "reservations/", json=body, timeout=200)

    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(request, range(40)))
    assert Counter(answer.status_code for answer in answers) == {201: 8, 409: 32}
    assert len({answer.json()["devices"][0]["name"] for answer in answers if answer.ok}) == 8
    assert all(answer.json()["next_start"] for answer in answers if not answer.ok)


def test_the_database_alone_stops_a_race(races):
    assert races("holders_without_the_lock('guarded', database_guard=True)") == 1


def test_control_with_both_guards_off_the_race_double_books(races):
    assert races("holders_without_the_lock('unguarded', database_guard=False)") == 8


def test_the_database_refuses_overlap_to_the_microsecond_however_it_is_written(races):
    assert races("refused_writes('written')") == {
        "insert overlapping by a microsecond": True,
        "insert inside": True,
        "insert empty": True,
        "insert back to back": False,
        "insert ended": False,
        "lengthen": True,
        "revive": True,
        "shorten": False,
    }


def test_a_lock_that_is_not_to_be_had_is_a_503_that_did_nothing(races):
    assert races("answers_while_the_lock_is_held('stalled')") == [503, "lock_timeout", "2", 503, True, 201]
