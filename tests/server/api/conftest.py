import pytest
import time_machine

from reservations.api.framework import rates
from tests.server.api.callers import with_token
from tests.server.world import NOW, make_host


@pytest.fixture
def clock():
    with time_machine.travel(NOW, tick=False) as clock:
        yield clock


@pytest.fixture
def atlas(db, clock, monkeypatch):
    """A lab with one host of four GPUs, at NOW."""
    monkeypatch.setattr(rates, "limiter", rates.Limiter())
    return make_host("atlas")


@pytest.fixture
def maria(atlas):
    return with_token("maria")


@pytest.fixture
def tom(atlas):
    return with_token("tom")


@pytest.fixture
def ada(atlas):
    return with_token("ada", admin=True)
