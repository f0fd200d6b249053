import contextlib
import os

import pytest

from tests.harness import needs
from tests.system.hosts.guests import Lan


@pytest.fixture(scope="package")
def base():
    needs.root()
    for program, package in {
        "mmdebstrap": None,
        "ip": "iproute2",
        "ssh": "openssh-client",
        "gcc": None,
    }.items():
        needs.program(program, package)
    Lan("build").tool("build", timeout=1200)


@pytest.fixture
def lan(base):
    """Boots guests, and takes them away again."""
    with contextlib.closing(Lan(f"lab{os.getpid()}")) as lan:
        yield lan
