"""The services against a model that counts devices hour by hour, and knows nothing of placement."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass

from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from labcore.refusals import Busy, Forbidden
from reservations.models import Allocation, Device, Reservation
from reservations.services.booking import changes
from tests.server import world
from tests.server.booking.helpers import HOUR, at, book, set_device, set_policy, sweep

HOSTS = {"atlas": 3, "borg": 2}
DEVICES = [f"{host}/gpu{number}" for host, count in HOSTS.items() for number in range(count)]
PEOPLE = ["ana", "ben", "cy"]
LONGEST, QUOTA_FREE = 8, 2

people, counts, lengths = st.sampled_from(PEOPLE), st.sampled_from([1, 1, 2, 3]), st.integers(1, 5)
picks = st.integers(0, 20)


@dataclass
class Booking:
    user: str
    start: int
    end: int
    tied: bool
    waiting: bool
    renew: bool
    devices: set

    @property
    def host(self):
        return min(self.devices).split("/")[0]


class Lab(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.savepoint = transaction.savepoint()
        self.now, self.failed = 0, set()
        self.book = {}  # By id, as it stood after the last step.

    def teardown(self):
        transaction.savepoint_rollback(self.savepoint)

    @initialize(most=st.sampled_from([99, 3]), quota=st.sampled_from([999, 12]))
    def set_limits(self, most, quota):
        self.most, self.quota = most, quota
        self.actors = {name: world.make_actor(name) for name in PEOPLE}
        set_policy(max_devices=most, max_device_hours=quota)

    def held(self, hour, **which):
        return sum(
            len(one.devices)
            for one in self.book.values()
            if one.start <= hour < one.end and all(getattr(one, key) == value for key, value in which.items())
        )

    def hours_ahead(self, user):
        last = max((one.end for one in self.book.values()), default=0)
        return sum(self.held(hour, user=user) for hour in range(self.now + QUOTA_FREE, last))

    def allowed(self, user, count, hours):
        added = count * sum(hour >= self.now + QUOTA_FREE for hour in hours)
        within_quota = not added or self.hours_ahead(user) + added <= self.quota
        return within_quota and all(self.held(hour, user=user) + count <= self.most for hour in hours)

    def must_fit(self, host, count, hours):
        """Packing's promise: with nothing tied or stranded, enough free devices at every moment will do."""
        here = [one for one in self.book.values() if one.host == host]
        if any((one.tied and one.start > self.now) or one.devices & self.failed for one in here):
            return False
        sound = HOSTS[host] - sum(name.startswith(host) for name in self.failed)
        return all(self.held(hour, host=host) + count <= sound for hour in hours)

    def pick(self, number):
        pk = sorted(self.book)[number % len(self.book)]
        return Reservation.objects.get(pk=pk), self.book[pk]

    @rule(user=people, count=counts, delay=st.integers(0, 6), length=lengths, renew=st.booleans())
    def reserve(self, user, count, delay, length, renew):
        hours = range(self.now + delay, self.now + delay + length)
        try:
            made = book(self.actors[user], f"gpu:{count}", hours.start, length, self.now, renew=renew)
        except Forbidden:
            assert not self.allowed(user, count, hours)
        except Busy:
            assert not any(self.must_fit(host, count, hours) for host in HOSTS)
        else:
            assert (made.start, made.end, made.allocations.count()) == (
                at(hours.start),
                at(hours.stop),
                count,
            )

    @rule(user=people, name=st.sampled_from(DEVICES), delay=st.integers(0, 3), length=lengths)
    def reserve_by_name(self, user, name, delay, length):
        hours = range(self.now + delay, self.now + delay + length)
        try:
            book(self.actors[user], name, hours.start, length, self.now)
        except Forbidden:
            assert not self.allowed(user, 1, hours)
        except Busy:
            on_it = [one for one in self.book.values() if name in one.devices]
            assert name in self.failed or any(
                one.start < hours.stop and hours.start < one.end for one in on_it
            )

    @rule(user=people, count=counts, length=lengths)
    def wait(self, user, count, length):
        made = book(self.actors[user], f"gpu:{count}", None, length, self.now, wait=True)
        slots_held = sum(one.waiting and one.user == user for one in self.book.values())
        for start in range(self.now, self.now + (1 if slots_held >= 2 else 40)):
            hours = range(start, start + length)
            if self.allowed(user, count, hours) and any(self.must_fit(host, count, hours) for host in HOSTS):
                assert made.start and made.start <= at(start)
                break

    @precondition(lambda self: self.book)
    @rule(number=picks, more=st.integers(1, 3))
    def extend(self, number, more):
        reservation, one = self.pick(number)
        hours, count = range(one.end, one.end + more), len(one.devices)
        try:
            changed = changes.extend(
                reservation, by=more * HOUR, actor=self.actors[one.user], now=at(self.now)
            )
        except Forbidden:
            assert hours.stop - one.start > LONGEST or not self.allowed(one.user, count, hours)
        except Busy:
            assert not self.must_fit(one.host, count, hours)
        else:
            assert changed.end == at(hours.stop)

    @precondition(lambda self: self.book)
    @rule(number=picks)
    def release(self, number):
        reservation, one = self.pick(number)
        changes.release(reservation, actor=self.actors[one.user], now=at(self.now))
        del self.book[reservation.pk]

    @rule(name=st.sampled_from(DEVICES))
    def fail_or_mend(self, name):
        self.failed = set() if self.failed else {name}
        Device.objects.update(fault="")
        for failed in self.failed:
            set_device(failed, fault="Xid 79")
        self.sweep()

    @rule()
    def pass_an_hour(self):
        self.now += 1
        self.sweep()

    def sweep(self):
        sweep(self.now)
        self.check(swept=True)

    @invariant()
    def holds_its_promises(self):
        self.check(swept=False)

    def check(self, swept):
        before, self.book = self.book, read_bookings()
        for first, second in itertools.combinations(self.book.values(), 2):
            assert not (
                first.devices & second.devices and first.start < second.end and second.start < first.end
            )

        renewed = {
            one.user for pk, one in before.items() if one.renew and self.book.get(pk, one).end > one.end
        }
        for pk, old in before.items():
            new, stranded = self.book.get(pk), bool(old.devices & self.failed)
            if old.start < self.now < old.end or (old.start == self.now and not swept):
                assert new and (new.start, new.devices) == (old.start, old.devices) and new.end >= old.end
            elif old.end > self.now and not (swept and (stranded or (old.waiting and old.user in renewed))):
                assert new and new.start <= old.start and new.end - new.start >= old.end - old.start
                assert len(new.devices) == len(old.devices) and (old.waiting or new.start == old.start)
                assert not old.tied or new.devices == old.devices
            if new and new.start >= self.now:
                assert not (new.devices - old.devices) & self.failed

        assert all(one.end > self.now and one.end - one.start <= LONGEST for one in self.book.values())
        assert all(n <= 2 for n in Counter(one.user for one in self.book.values() if one.waiting).values())
        for user in PEOPLE:
            assert self.hours_ahead(user) <= self.quota
            assert all(self.held(one.start, user=user) <= self.most for one in self.book.values())


def read_bookings():
    found = {}
    for row in Allocation.objects.live().select_related("reservation__user", "device__host"):
        one = row.reservation
        assert (row.start, row.end) == (one.start, one.end) and one.state != "ended"
        start, end = ((when - at(0)) / HOUR for when in (one.start, one.end))
        assert start.is_integer() and end.is_integer()
        booking = Booking(
            one.user.username, int(start), int(end), one.tied, one.state == "waiting", one.renew, set()
        )
        found.setdefault(one.pk, booking).devices.add(row.device.name)
    return found


def test_the_services_agree_with_the_model(db):
    for name, count in HOSTS.items():
        world.make_host(name, count)
    Device.objects.update(processes=[{"pid": 7}])
    set_policy(max_duration=f"{LONGEST}h", quota_free=f"{QUOTA_FREE}h", default_duration="3h")
    examples = int(os.environ.get("MODEL_EXAMPLES", "25"))
    run_state_machine_as_test(Lab, settings=settings(max_examples=examples, stateful_step_count=35))
