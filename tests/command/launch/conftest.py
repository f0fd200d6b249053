import pytest

from tests.harness import wait_for


@pytest.fixture
def new_host(lab):
    """Makes hosts in the module's lab, whose agents stop with the test."""
    hosts = []

    def make(machine="gpu:4", **options):
        hosts.append(lab.add_host(machine, **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def reserve():
    def reserve(host, user, request, *options):
        number = host.json(user, "reserve", request, *(options or ["--host", host.name]))["id"]
        return wait_for(lambda: (found := host.json(user, "show", number))["granted"] and found, "the grant")

    return reserve
