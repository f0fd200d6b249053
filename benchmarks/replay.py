"""Replays a workload on 24 GPUs through labctl's services, and through first-come-first-served.

python -m benchmarks.replay [FILE]

FILE is CSV with the columns arrival_seconds, gpus and duration_seconds. docs/sharing.md has the method.
"""

import argparse
import csv
import heapq
import math
import os
import random
import statistics
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

HOSTS, GPUS, PEOPLE = 3, 8, 12
HOUR = 3600
LONGEST_NOTICE = 48 * HOUR
ZERO = datetime(2027, 1, 4, tzinfo=UTC)
WORKLOAD = Path(__file__).with_name("replay_workload.csv")


class Job(NamedTuple):
    number: int
    arrival: int
    gpus: int
    seconds: int


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [
            [int(row[column]) for column in ("arrival_seconds", "gpus", "duration_seconds")]
            for row in csv.DictReader(file)
        ]
    if len(rows) < 2 or not all(1 <= gpus <= GPUS and seconds > 0 for _, gpus, seconds in rows):
        raise ValueError(f"it needs two jobs or more, each of 1 to {GPUS} GPUs and a second or longer")
    return [Job(number, *row) for number, row in enumerate(sorted(rows, key=lambda row: row[0]))]


def booking_order(jobs):
    """(when it is booked, job): each up to two days before it should start."""
    chance = random.Random(1)
    return sorted((job.arrival - chance.randrange(LONGEST_NOTICE), job) for job in jobs)


def fcfs_queue(jobs):
    """Each job's start, when none passes an earlier one. It takes the first host that has enough free."""
    free_at, starts, clock = [[0] * GPUS for _ in range(HOSTS)], {}, 0
    for job in jobs:
        ready = [max(clock, job.arrival, sorted(host)[job.gpus - 1]) for host in free_at]
        clock = starts[job] = min(ready)
        host = free_at[ready.index(clock)]
        host.sort()
        host[: job.gpus] = [clock + job.seconds] * job.gpus
    return starts


def fcfs_calendar(jobs):
    """The jobs accepted, when each takes the first devices that are free throughout and keeps them."""
    hosts, starts = [[[] for _ in range(GPUS)] for _ in range(HOSTS)], {}
    for _, job in booking_order(jobs):
        start, end = job.arrival, job.arrival + job.seconds
        for host in hosts:
            free = [held for held in host if not any(start < to and since < end for since, to in held)]
            if len(free) >= job.gpus:
                for held in free[: job.gpus]:
                    held.append((start, end))
                starts[job] = start
                break
    return starts


def at(seconds):
    return ZERO + timedelta(seconds=seconds)


def new_lab():
    """Returns a function that books a job for its owner."""
    from labcore.requests import Request
    from reservations.services.booking import reserving
    from reservations.services.booking.drafts import Booking
    from reservations.services.core import policy
    from reservations.services.core.actors import CONSOLE
    from tests.server import world

    policy.update({"max_duration": "none", "horizon": "none"}, actor=CONSOLE, now=ZERO)
    for number in range(HOSTS):
        world.make_host(f"host{number}", GPUS)
    people = [world.make_actor(f"user{number}", email="") for number in range(PEOPLE)]

    def book(job, now, seconds, **options):
        ask = Booking(Request("gpu", job.gpus), duration=timedelta(seconds=seconds), **options)
        return reserving.reserve(ask, actor=people[job.number % PEOPLE], now=at(now))

    return book


def settle():
    """What the hosts' agents would report after each end."""
    from reservations.models import Allocation

    Allocation.objects.filter(live=False, settled=False).update(settled=True)


def labctl_queue(jobs):
    """Each job waits for its length rounded up to a whole hour, and is released when it is done."""
    from reservations.models import Reservation
    from reservations.services.booking import changes
    from reservations.services.core.actors import SYSTEM
    from reservations.services.placement import deadlines

    book, coming, waiting, finishes, starts = new_lab(), list(reversed(jobs)), {}, [], {}
    next_slot = math.inf
    while coming or waiting:
        arrival, finish = coming[-1].arrival if coming else math.inf, finishes[0][0] if finishes else math.inf
        now = min(arrival, finish, next_slot)
        if now == finish:
            changes.end(Reservation(pk=heapq.heappop(finishes)[1]), "finished", actor=SYSTEM, now=at(now))
            settle()
        elif now == next_slot:
            deadlines.advance(at(now))
        else:
            job = coming.pop()
            waiting[book(job, now, math.ceil(job.seconds / HOUR) * HOUR, wait=True).pk] = job
        next_slot = math.inf
        slots = Reservation.objects.filter(pk__in=waiting, start__isnull=False)
        for pk, state, start in slots.values_list("pk", "state", "start"):
            if state == "waiting":
                next_slot = min(next_slot, (start - ZERO).total_seconds())
            else:
                starts[job := waiting.pop(pk)] = now
                heapq.heappush(finishes, (now + job.seconds, pk))
    return starts


def labctl_calendar(jobs):
    from labcore.refusals import Busy
    from reservations.services.placement import deadlines

    book, starts = new_lab(), {}
    for now, job in booking_order(jobs):
        deadlines.advance(at(now))
        settle()
        try:
            book(job, now, job.seconds, start=at(job.arrival))
        except Busy:
            continue
        starts[job] = job.arrival
    return starts


def figures(jobs, starts):
    """Utilisation is measured from the first arrival to the last."""
    first, last = jobs[0].arrival, max(jobs[-1].arrival, jobs[0].arrival + 1)
    used = sum(job.gpus * max(0, min(start + job.seconds, last) - start) for job, start in starts.items())
    waits = [(start - job.arrival) / HOUR for job, start in starts.items()]
    return {
        "utilisation": f"{used / (HOSTS * GPUS * (last - first)):.1%}",
        "median wait": f"{statistics.median(waits):.2f} h",
        "95th-percentile wait": f"{sorted(waits)[math.ceil(len(waits) * 0.95) - 1]:.2f} h",
        "longest wait": f"{max(waits):.0f} h",
        "accepted": f"{len(starts)} of {len(jobs)}",
    }


def compare(jobs):
    """The figures of each way to share. It leaves the database as it found it."""
    from django.db import transaction

    for name, replay in {
        "Queue, labctl": labctl_queue,
        "Queue, FCFS": fcfs_queue,
        "Calendar, labctl": labctl_calendar,
        "Calendar, FCFS": fcfs_calendar,
    }.items():
        with transaction.atomic():
            starts = replay(jobs)
            transaction.set_rollback(True)
        yield name, starts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=WORKLOAD)
    path = parser.parse_args().file
    try:
        jobs = read(path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"{path} is not a workload like {WORKLOAD.name}: {error}")

    import django
    from django.core.management import call_command

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(LABCTL_DATA_DIR=folder, LABCTL_DATABASE_URL="", LABCTL_REDIS_URL="")
        os.environ["DJANGO_SETTINGS_MODULE"] = "reservations.settings"
        django.setup()
        call_command("migrate", verbosity=0)
        for name, starts in compare(jobs):
            line = ", ".join(f"{label} {value}" for label, value in figures(jobs, starts).items())
            print(f"{name:<18}{line}", flush=True)


if __name__ == "__main__":
    main()
