import pytest
import time_machine

from tests.server.accounts.visits import PASSWORD
from tests.server.world import NOW, make_user


@pytest.fixture
def clock():
    with time_machine.travel(NOW, tick=False) as clock:
        yield clock


@pytest.fixture
def maria(db):
    """An admin with a password."""
    user = make_user("maria", admin=True)
    user.set_password(PASSWORD)
    user.save()
    return user
