import pytest

from tests.server import world


@pytest.fixture
def atlas(db):
    return world.make_host("atlas")


@pytest.fixture
def borg(db):
    return world.make_host("borg")


def person(name, admin=False):
    @pytest.fixture(name=name)
    def fixture(db):
        return world.make_actor(name, admin)

    return fixture


ana, ben, cy = map(person, ["ana", "ben", "cy"])
root = person("root", admin=True)
