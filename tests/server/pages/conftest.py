import contextlib

import pytest
import time_machine
from django.test import Client

from tests.server.world import NOW, make_actor


@pytest.fixture
def visit(browser, lab):
    """Signs people in. No page that they see may break the content security policy or throw."""
    from tests.server.pages.driving import Visitor

    visitors = []
    with contextlib.ExitStack() as cleanup:

        def sign_in(name, **options):
            visitors.append(cleanup.enter_context(contextlib.closing(Visitor(browser, lab, name, **options))))
            return visitors[-1]

        yield sign_in
    assert [problem for visitor in visitors for problem in visitor.problems] == []


@pytest.fixture
def frozen(db):
    with time_machine.travel(NOW, tick=False) as traveller:
        yield traveller


@pytest.fixture
def person(frozen):
    """Makes a test client, signed in as a new account that is its `actor`."""

    def sign_in(name, admin=False, **fields):
        client = Client()
        client.actor = make_actor(name, admin, **fields)
        client.force_login(client.actor.user, "django.contrib.auth.backends.ModelBackend")
        return client

    return sign_in
