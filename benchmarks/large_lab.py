"""The time of one booking, in an empty lab and in a large and old one."""

import time

import requests

HOSTS, GPUS, COMING, PAST = 512, 8, 20_000, 500_000

MAKE_HOSTS = """
    from tests.server.world import make_host
    [make_host(f"node{{number}}", {gpus}, now=now).pk for number in range({hosts})]
"""
# Reservation n takes device n mod 4,096, in the slot n div 4,096 counted from now: 12-hour slots, 8 hours
# long, so that every device is busy now and the gaps are short. PostgreSQL makes the rows, for speed.
MAKE_RESERVATIONS = """
    from datetime import timedelta
    from django.db import connection
    from tests.server.world import make_user
    users = [make_user(f"user{{number}}").pk for number in range(200)]
    model = Reservation.objects.create(
        user_id=users[0], request="gpu:1", created=now, duration=timedelta(hours=8),
        state="ended", end_reason="cancelled", start=now, end=now,
    )
    start = "(%(now)s + (floor(n / {devices}.0) * 12 - 1) * interval '1 hour')"
    chosen = {{
        "id": f"{{model.pk + 1}} + {past} + n",
        "uuid": "gen_random_uuid()",
        "user_id": f"{{users[0]}} + abs(n) %% 200",
        "state": "case when n < 0 then 'ended' when n < {devices} then 'active' else 'scheduled' end",
        "end_reason": "case when n < 0 then 'expired' else '' end",
        "start": start,
        "end": f"{{start}} + interval '8 hours'",
    }}
    columns = [field.column for field in Reservation._meta.concrete_fields]
    quoted = [f'"{{column}}"' for column in columns]
    values = [chosen.get(column, name) for column, name in zip(columns, quoted)]
    first_device = Device.objects.order_by("pk").first().pk
    with connection.cursor() as cursor:
        cursor.execute(
            f"insert into reservations_reservation ({{', '.join(quoted)}}) select {{', '.join(values)}} "
            f"from reservations_reservation, generate_series(-{past}, {coming} - 1) n "
            f"where id = {{model.pk}}",
            {{"now": now}},
        )
        cursor.execute(
            'insert into reservations_allocation (reservation_id, device_id, start, "end", live, settled) '
            f"select id, {{first_device}} + id %% {devices}, "
            'start, "end", '
            "state <> 'ended', state = 'ended' from reservations_reservation where id > %s",
            [model.pk],
        )
        cursor.execute("select setval('reservations_reservation_id_seq', 10000000)")
        cursor.execute("vacuum analyze")
"""
ASKS = {
    "booking": {"request": "gpu:2", "start": "in 8h", "hours": 2},  # Into a gap.
    "waiting": {"request": "gpu:2", "hours": 2, "wait": True},  # The earliest slot on any host.
}


def time_bookings(lab, ask, runs=25):
    api, times = lab.add_user("booker"), []
    with requests.Session() as session:
        session.headers["Authorization"] = f"Bearer {api.token}"
        for _ in range(runs + 3):
            began = time.perf_counter()
            answer = session.post(f"{lab.url}/api/v1/reservations/", json=ask)
            times.append((time.perf_counter() - began) * 1000)
            assert answer.status_code == 201, answer.text
            api.post(f"reservations/{answer.json()['id']}/release/")
            time.sleep(0.2)
    return times[3:]


def measure(new_lab):
    figures = {}
    for size, hosts in [("empty", 1), ("large", HOSTS)]:
        with new_lab(env={"LABCTL_OFFLINE_SECONDS": 86400}) as lab:  # These hosts have no agents.
            lab.eval(MAKE_HOSTS.format(hosts=hosts, gpus=GPUS))
            if size == "large":
                lab.eval(MAKE_RESERVATIONS.format(devices=HOSTS * GPUS, coming=COMING, past=PAST))
                time.sleep(5)
            figures |= {f"{name}_{size}": time_bookings(lab, ask) for name, ask in ASKS.items()}
    return figures
