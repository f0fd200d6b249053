import pytest
from django.core import serializers

from labcore.requests import parse_request
from reservations.models import ApiToken, AuditRecord, Reservation, User
from reservations.services.accounts import users
from reservations.services.booking import reserving
from reservations.services.booking.drafts import Booking
from reservations.services.core.actors import CONSOLE
from tests.server.api.callers import Caller, vouched, with_token
from tests.server.world import NOW, host_token, make_actor, make_host, make_user


def test_a_hosts_word_makes_the_account_on_first_use(atlas, settings):
    settings.MAIL_DOMAIN = "lab.test"
    make_host("borg")
    me = vouched("maria").get("me/")
    assert (me["name"], me["email"], me["vouched_by"]) == ("maria", "maria@lab.test", "atlas")
    assert vouched("maria", "borg").get("me/")["name"] == "maria"
    assert not User.objects.get().has_usable_password()


def test_a_hosts_word_never_takes_an_account_that_only_shares_the_name(atlas):
    make_user("maria", unix_name=None)
    assert vouched("maria").get("me/")["name"] == "maria-2"
    assert User.objects.get(username="maria").unix_name is None


@pytest.mark.parametrize("name", ["", "-rf", "a b", "a/b", "x" * 65])
def test_a_name_that_no_unix_user_has_is_refused(atlas, name):
    vouched(name).get("me/", 400)
    assert not User.objects.exists()


def test_tokens_of_people_and_of_hosts_do_not_stand_in_for_each_other(maria):
    Caller(host_token("atlas")).get("me/", 401)
    maria.expect(401, "GET", "me/", headers={"Labctl-Unix-User": "tom"})
    response = Caller(**{"Labctl-Unix-User": "maria"}).send("GET", "me/")
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")


def test_a_vouched_admin_cannot_get_admin_rights(ada):
    on_host = vouched("ada")
    assert (ada.get("me/")["admin"], on_host.get("me/")["admin"]) == (True, False)
    assert on_host.patch("me/", {"email": "root@elsewhere.test"}, 403)["code"] == "vouched"
    child = Caller(on_host.post("tokens/", {"name": "child"}, 201)["token"])
    grandchild = Caller(child.post("tokens/", {"name": "grandchild"}, 201)["token"])
    assert grandchild.get("users/", 403)["code"] == "admin_only"
    [full] = [token["id"] for token in ada.get("tokens/")["results"] if not token["vouched_by"]]
    assert full not in [token["id"] for token in on_host.get("tokens/")["results"]]
    on_host.post(f"tokens/{full}/rotate/", status=404)
    on_host.expect(404, "DELETE", f"tokens/{full}/")


def test_a_vouched_token_ends_running_work_only_on_its_host(maria):
    make_host("borg")
    elsewhere = Caller(vouched("maria", "borg").post("tokens/", {"name": "borg"}, 201)["token"])
    path = f"reservations/{maria.book(host='atlas', hours=4)['id']}/"
    assert elsewhere.post(path + "release/", status=403)["code"] == "wrong_host"
    assert elsewhere.patch(path, {"hours": 1}, 403)["code"] == "wrong_host"
    assert vouched("maria").post(path + "release/")["state"] == "ended"


def test_a_token_is_stored_hashed_and_can_be_rotated_and_revoked(maria):
    made = maria.post("tokens/", {"name": "laptop"}, 201)
    assert made["token"] not in serializers.serialize(
        "json", [*ApiToken.objects.all(), *AuditRecord.objects.all()]
    )
    rotated = Caller(made["token"]).post(f"tokens/{made['id']}/rotate/")
    Caller(made["token"]).get("me/", 401)
    assert Caller(rotated["token"]).get("me/")["name"] == "maria"
    maria.expect(200, "DELETE", f"tokens/{made['id']}/")
    Caller(rotated["token"]).get("me/", 401)


def test_a_disabled_user_loses_tokens_bookings_and_devices(maria, tom, ada):
    for fields in ({}, {"wait": True}, {"start": "fri 9am"}):
        maria.book("gpu:4", **fields)
    wait = tom.book("gpu:4", wait=True)
    ada.patch("users/maria/", {"active": False})
    ended = Reservation.objects.filter(user__username="maria").order_by("pk")
    assert [each.end_reason for each in ended] == ["reclaimed", "cancelled", "cancelled"]
    assert tom.get(f"reservations/{wait['id']}/")["state"] == "active"
    assert vouched("maria").get("me/", 403)["code"] == "disabled"
    ada.patch("users/maria/", {"active": True})
    maria.get("me/", 401)
    vouched("maria").get("me/")


def test_a_booking_that_slips_past_a_disabling_is_ended_later(atlas):
    let_in = make_actor("maria")
    users.disable(User.objects.get(), actor=CONSOLE, now=NOW)
    reserving.reserve(Booking(parse_request("gpu")), actor=let_in, now=NOW)
    users.end_for_disabled(NOW)
    assert Reservation.objects.get().end_reason == "reclaimed"


def test_an_admin_cannot_lock_themselves_out(ada):
    ada.patch("users/ada/", {"active": False}, 403)
    ada.patch("users/ada/", {"email": "new@lab.test", "admin": False}, 403)
    assert ada.get("users/ada/")["email"] == "ada@lab.test"


def test_a_unix_name_does_not_change_under_running_work(maria, tom, ada):
    assert ada.patch("users/maria/", {"unix_name": "tom"}, 409)["code"] == "exists"
    held = maria.book()
    ada.patch("users/maria/", {"unix_name": "mlopez"}, 409)
    maria.post(f"reservations/{held['id']}/release/")
    ada.patch("users/maria/", {"unix_name": "mlopez"})
    assert vouched("mlopez").get("me/")["name"] == "maria"


def test_add_user_promotes_an_account_that_a_host_made_but_not_its_tokens(atlas):
    before = Caller(vouched("maria").post("tokens/", {"name": "before"}, 201)["token"])
    users.add_user("maria", admin=True, email="maria@lab.test", actor=CONSOLE, now=NOW)
    assert (with_token("maria").get("me/")["admin"], before.get("me/")["admin"]) == (True, False)


@pytest.mark.parametrize(
    "bad",
    [
        {"email": "maria"},
        {"email": "a@b.test\nBcc: c@d.test"},
        {"time_zone": "../etc"},
        {"muted_mail": ["x"]},
    ],
)
def test_preferences_change_together_or_not_at_all(maria, bad):
    maria.patch("me/", {"notify_email": "m@home.test", **bad}, 400)
    assert maria.get("me/")["notify_email"] == ""
    assert vouched("maria").patch("me/", {"notify_email": "m@home.test"})["notify_email"] == "m@home.test"


def test_a_browser_needs_its_csrf_token_to_change_anything(atlas):
    browser = Caller()
    browser.client.force_login(make_user("maria"), "django.contrib.auth.backends.ModelBackend")
    assert "CSRF" in browser.book(status=403)["message"]
    browser.client.get("/api/v1/docs/")
    browser.headers["X-CSRFToken"] = browser.client.cookies["csrftoken"].value
    assert browser.book()["user"] == "maria"
