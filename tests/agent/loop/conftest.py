import contextlib

import pytest

from tests.agent.loop.scripted import Machine
from tests.harness import needs


@pytest.fixture
def new_machine():
    needs.root()
    with contextlib.ExitStack() as cleanup:
        yield lambda *options, **named: cleanup.enter_context(contextlib.closing(Machine(*options, **named)))


@pytest.fixture
def machine(new_machine):
    return new_machine().start()
