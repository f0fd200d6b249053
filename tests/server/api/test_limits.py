import types

import pytest

from labcore.versions import OLDEST_PROTOCOL, PROTOCOL, PROTOCOL_HEADER
from reservations.api.framework import rates
from tests.server.api.callers import vouched


def test_the_default_rate_allows_40_at_once_and_600_in_15_seconds(settings):
    for count, seconds in [(40, 0), (600, 0), (6000, 150)]:
        limiter = rates.Limiter()
        for number in range(count):
            limiter.admit("maria", settings.API_RATE, seconds * number / count)
    with pytest.raises(rates.RateLimited, match="1000 at once, and then 100 a second"):
        for _ in range(1001):
            limiter.admit("tom", settings.API_RATE, 0)


def test_each_user_of_a_host_is_limited_alone_and_recovers(maria, settings, monkeypatch):
    settings.API_RATE = 0.5
    monkeypatch.setattr(rates, "time", types.SimpleNamespace(monotonic=lambda: 0))
    assert [vouched("maria").send("GET", "me/").status_code for _ in range(6)] == [200] * 5 + [429]
    refused = vouched("maria").send("GET", "me/")
    assert (refused["Retry-After"], refused.json()["code"]) == ("2", "rate_limited")
    vouched("tom").get("me/")
    maria.get("me/")
    rates.time.monotonic = lambda: 2
    vouched("maria").get("me/")


def test_each_limit_is_named_in_its_refusal(maria):
    assert "64 KiB" in maria.book(note="x" * 70_000, status=413)["message"]
    assert "1000" in maria.get("reservations/?limit=1001", 400)["message"]
    assert "366 days" in maria.get("reservations/?from=2027-01-01&to=2029-01-01", 400)["message"]


def test_a_client_that_is_too_old_is_told_so(maria):
    response = maria.send("GET", "me/", headers={PROTOCOL_HEADER: str(OLDEST_PROTOCOL - 1)})
    assert (response.status_code, response.json()["code"]) == (426, "client_too_old")
    assert response[PROTOCOL_HEADER] == str(PROTOCOL)


def test_wrong_routes_methods_and_types_get_json_errors(maria):
    assert "slash" in maria.post("reservations", {"request": "gpu"}, 404)["message"]
    assert maria.expect(405, "PUT", "reservations/")["code"] == "method_not_allowed"
    assert maria.get(f"reservations/{10**30}/", 404)["code"] == "not_found"
    form = maria.client.post("/api/v1/reservations/", {"request": "gpu"}, headers=maria.headers)
    assert (form.status_code, form.json()["code"]) == (400, "invalid")
