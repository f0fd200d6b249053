"""How soon a large lab's week is usable in Chromium, and how smoothly it scrolls."""

import contextlib
import statistics

from tests.harness.browser import chromium
from tests.server.pages.driving import Visitor

HOSTS, DEVICES, RESERVATIONS, PEOPLE = 64, 8, 5000, 80
LOADS = 7
SETTLE_MS = 1500  # A new profile starts browser processes, which is not the page's time.

FILL = f"""
    import random
    from datetime import timedelta
    from tests.server.world import make_host, make_user

    chance = random.Random(1)
    people = [make_user(f"user{{number}}") for number in range({PEOPLE})]
    hosts = [make_host(f"node{{number:02}}", {DEVICES}, simulated=True) for number in range({HOSTS})]
    groups = []
    for host in hosts:
        devices = list(host.devices.order_by("number"))
        groups += [devices[:4], devices[4:6], devices[6:7], devices[7:]]
    week = now.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=2)
    turn = timedelta(days=7) / ({RESERVATIONS} // len(groups) + 1)
    rows = []
    for number in range({RESERVATIONS}):
        start = week + turn * (number // len(groups) + chance.uniform(0, 0.2))
        length = turn * chance.uniform(0.4, 0.8)
        rows.append(Reservation(
            user=chance.choice(people), request=f"gpu:{{len(groups[number % len(groups)])}}",
            state="scheduled",
            created=now, start=start, end=start + length, duration=length, note=f"experiment {{number}}",
        ))
    Allocation.objects.bulk_create(
        Allocation(reservation=row, device=device, start=row.start, end=row.end)
        for number, row in enumerate(Reservation.objects.bulk_create(rows))
        for device in groups[number % len(groups)]
    )
    week.date().isoformat()
"""

# From the start of the navigation until the frame with the bars in it has been painted.
USABLE = """
    window.usable = new Promise((done) => {
        const look = () => document.querySelector("#timeline[aria-busy=false] .bar")
            ? setTimeout(() => done(performance.now())) : requestAnimationFrame(look);
        look();
    });
"""
SCROLL = """async () => {
    const timeline = document.getElementById("timeline");
    const frames = [];
    let last = await new Promise(requestAnimationFrame);
    while (timeline.scrollTop + timeline.clientHeight < timeline.scrollHeight - 1) {
        timeline.scrollTop += 40;
        const now = await new Promise(requestAnimationFrame);
        frames.push(now - last);
        last = now;
    }
    return frames;
}"""


def measure(lab):
    day, loads = lab.eval(FILL), []
    with chromium() as browser:
        for _ in range(LOADS):
            # A new profile each time, so that nothing is cached.
            visitor = Visitor(browser, lab, "user0", viewport={"width": 1440, "height": 900})
            with contextlib.closing(visitor):
                page = visitor.page
                page.add_init_script(USABLE)
                page.wait_for_timeout(SETTLE_MS)
                with page.expect_response("**/calendar.json*") as answer:
                    page.goto(f"/?date={day}")
                loads.append(page.evaluate("window.usable"))
                assert len(answer.value.json()["bookings"]) == RESERVATIONS
                if len(loads) == LOADS:
                    frames = page.evaluate(SCROLL)
    slow = round(statistics.quantiles(frames, n=20)[-1], 1)
    return {"calendar_usable": loads, "calendar_frame": frames, "calendar_frame_p95": slow}
