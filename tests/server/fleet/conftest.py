import pytest

from tests.server.fleet.reporting import Reporter
from tests.server.world import make_actor


@pytest.fixture
def atlas(db):
    return Reporter()


@pytest.fixture
def ana(db):
    return make_actor("ana")


@pytest.fixture
def ben(db):
    return make_actor("ben")


@pytest.fixture
def admin(db):
    return make_actor("admin", admin=True)
