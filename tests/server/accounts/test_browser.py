"""The account pages and the API's docs, in Chromium."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.harness.waiting import wait_for
from tests.server.pages.checks import check_page, watch


@pytest.fixture
def page(browser, lab):
    with browser.new_context(base_url=lab.url) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        problems = watch(page)
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        assert problems == []


def test_an_invited_person_chooses_a_password_and_sets_their_account_up(lab, page):
    lab.admin.post("users/", name="nia", email="nia@lab.test")
    lab.admin.post("users/nia/invite/")
    [mail] = wait_for(lambda: lab.smtp.to("nia@lab.test"), "the invitation")
    page.goto(re.search(r"http\S+/login/link/\S+", mail.get_body("plain").get_content())[0])
    check_page(page)
    page.get_by_label("New password").fill("four quiet gpus")
    page.get_by_label("The same again").fill("four quiet gpus")
    page.get_by_role("button", name="Set my password").click()
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/login/")

    page.goto("/account/")
    check_page(page)
    page.get_by_label("Name").fill("nia")
    page.get_by_label("Password").fill("four quiet gpus")
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("Time zone").select_option("Asia/Tokyo")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Your settings are saved.")).to_be_visible()
    page.get_by_label("Name of a new token").fill("laptop")
    page.get_by_role("button", name="Make a token").click()
    page.get_by_role("link", name="Done").click()
    expect(page.get_by_role("row", name="laptop")).to_contain_text("JST")
    page.wait_for_load_state()
    check_page(page)
    page.get_by_role("button", name="Revoke laptop").click()
    expect(page.get_by_text("The token laptop is revoked.")).to_be_visible()


def test_a_one_time_link_opens_the_calendar_and_the_apis_docs_can_be_tried(lab, page):
    link = lab.add_user("tom").post("me/web-link/")["url"]
    page.goto(link)
    assert urlsplit(page.url).path == "/"
    assert page.goto(link).status == 404

    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto("/api/v1/docs/")
    page.get_by_text("Fetch the notices that the caller has not seen").click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/me/notices/") as answer:
        page.get_by_role("button", name="Execute").click()
    assert answer.value.status == 200
    assert all(url.startswith((lab.url, "data:")) for url in fetched)
