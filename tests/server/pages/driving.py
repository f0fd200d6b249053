"""Works the calendar as a person does, with the mouse."""

from datetime import UTC, datetime, time, timedelta

from playwright.sync_api import expect

from tests.server.pages.checks import watch

POINT = """([device, day, share]) => {
    const row = document.querySelector(`.name[data-device="${device}"]`).getBoundingClientRect();
    const column = document.querySelector(`.day[data-day="${day}"]`).getBoundingClientRect();
    return [column.left + column.width * share, row.top + row.height / 2];
}"""


def today():
    return datetime.now(UTC).date()


def at(day, hour):
    return datetime.combine(day, time(hour), UTC)


def window(reservation):
    return tuple(datetime.fromisoformat(reservation[edge]) for edge in ("start", "end"))


def book(api, request, day, hour, hours, **fields):
    start = at(day, hour)
    end = start + timedelta(hours=hours)
    return api.post("reservations/", request=request, start=start.isoformat(), end=end.isoformat(), **fields)


class Visitor:
    """A signed-in person in a browser of their own."""

    def __init__(self, browser, lab, name, *, admin=False, zone="UTC", **options):
        self.api = lab.add_user(name, admin=admin)
        cookie = lab.eval(f"""
            from django.test import Client
            client = Client()
            user = User.objects.get(username={name!r})
            client.force_login(user, "django.contrib.auth.backends.ModelBackend")
            client.cookies["sessionid"].value
        """)
        options = {"viewport": {"width": 1400, "height": 800}, **options}
        self.context = browser.new_context(base_url=lab.url, timezone_id=zone, **options)
        self.context.set_default_timeout(60_000)
        self.context.add_cookies([{"name": "sessionid", "value": cookie, "url": lab.url}])
        self.page = self.context.new_page()
        self.problems = watch(self.page)
        self.panel = self.page.locator("#panel")
        self.toast = self.page.locator("#toast")

    def calendar(self, host, day, view="week", more=""):
        self.page.goto(f"/?host={host}&date={day}&view={view}{more}")
        self.drawn()

    def drawn(self):
        expect(self.page.locator("#timeline")).to_have_attribute("aria-busy", "false")

    def point(self, device, day, hour, hours_in_day=24):
        return self.page.evaluate(POINT, [device, str(day), hour / hours_in_day])

    def drag(self, first, last):
        self.page.mouse.move(*first)
        self.page.mouse.down()
        self.page.mouse.move(*last, steps=3)
        self.page.mouse.up()

    def bar(self, reservation):
        return self.page.locator(f'.bar[data-booking="{reservation["id"]}"]')

    def press(self, name):
        self.panel.get_by_role("button", name=name, exact=True).click()

    def reservations(self, host):
        return self.api.results("reservations/", user="me", host=host, state="open")

    def close(self):
        self.context.close()
