"""When a session goes on asking, and when it gives up."""

import itertools

import pytest

from labctl.connect import agent
from labctl.errors import Failure, Unreachable, from_answer
from labctl.launch import session

NEVER_SENT = {"code": "server_unreachable", "message": "Down.", "retry": False}
GRANTED = {"event": "granted"}


@pytest.fixture
def ask(monkeypatch):
    """The first event but `waiting`, from an agent that fails 100 times, a second apart, and then grants."""

    def first_event(first, then, wait=True):
        failures = iter([first, *[then] * 100])

        def converse(request, timeout):
            if failure := next(failures, None):
                raise failure
            yield GRANTED

        clock = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(agent, "converse", converse)
            patch.setattr(agent, "is_managed", lambda: True)
            patch.setattr(session, "time", type("Time", (), {"monotonic": clock.__next__, "sleep": float}))
            return next(event for event in session._events({"wait": wait}) if event["event"] != "waiting")

    return first_event


@pytest.mark.parametrize("first", [Unreachable("Hung up."), from_answer(503, NEVER_SENT | {"retry": True})])
@pytest.mark.parametrize("then", [agent.NoAgent("Gone."), from_answer(503, NEVER_SENT)])
def test_session_that_may_have_booked_goes_on_unless_told_not_to_wait(ask, first, then):
    assert ask(first, then) == GRANTED
    with pytest.raises(Unreachable):
        ask(first, then, wait=False)


@pytest.mark.parametrize(
    "failure", [agent.NoAgent("Gone."), from_answer(503, NEVER_SENT), from_answer(409, {})]
)
def test_session_that_booked_nothing_gives_up(ask, failure):
    with pytest.raises(Failure):
        ask(failure, failure)
