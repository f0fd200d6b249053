"""Hosts whose agents are older than the server."""

import pytest

from labcore import features
from labcore.codes import OrderAction
from labcore.refusals import Busy
from labcore.versions import PROTOCOL
from reservations.models import Order
from reservations.services.fleet import orders
from tests.server.fleet.reporting import reserve
from tests.server.world import NOW


def test_an_order_is_kept_off_a_host_until_its_agent_knows_it(atlas, ana, admin, monkeypatch):
    monkeypatch.setitem(features.ORDER_FEATURES, OrderAction.RECLAIM, features.Feature.WAITING_CODES)
    held = reserve(ana)
    atlas.send()  # As the first release does, it names no protocol.
    assert "too old to run a request such as" in atlas.host.too_old

    with pytest.raises(Busy, match=r"The agent on atlas is too old to .* upgrade labctl there") as refusal:
        orders.reclaim("atlas", actor=admin, now=NOW)

    held.refresh_from_db()
    assert (refusal.value.code, held.state, Order.objects.count()) == ("agent_too_old", "active", 0)
    atlas.send(protocol=PROTOCOL)
    orders.reclaim("atlas", actor=admin, now=NOW)
    assert (atlas.host.too_old, len(atlas.schedule().orders)) == ("", 1)
